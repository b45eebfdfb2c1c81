package imagestore

import "testing"

func TestNamesAreSpeltAsTheRuntimeStoresThem(t *testing.T) {
	for short, want := range map[string]string{
		"xdplb":                         "docker.io/library/xdplb:latest",
		"xdplb:v1":                      "docker.io/library/xdplb:v1",
		"net/xdplb:v1":                  "docker.io/net/xdplb:v1",
		"docker.io/xdplb":               "docker.io/library/xdplb:latest",
		"localhost/xdplb:v1":            "localhost/xdplb:v1",
		"registry:5000/net/xdplb":       "registry:5000/net/xdplb:latest",
		"[fd00::1]:5000/xdplb:v1":       "[fd00::1]:5000/xdplb:v1",
		"example.com/xdplb:v1@sha256:0": "example.com/xdplb@sha256:0",
	} {
		if got := fullName(short); got != want {
			t.Errorf("%s: got %s, want %s", short, got, want)
		}
	}
}
