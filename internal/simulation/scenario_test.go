package simulation

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestScenarios(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no scenarios: %v", err)
	}
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".txt"), func(t *testing.T) {
			if testing.Short() && strings.HasSuffix(path, "member-limit.txt") {
				t.Skip("65 members take too long for -short")
			}
			t.Parallel()
			w := newWorld(max(*onlySeed, 1))
			if err := w.play(readScenario(t, path)); err != nil {
				t.Errorf("%s:%v", path, err)
			}
			if t.Failed() || *onlySeed != 0 {
				t.Log(w.timeline)
			}
		})
	}
}

func readScenario(t *testing.T, path string) string {
	t.Helper()
	script, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(script)
}

// play returns the first failure, after its line's number.
func (w *world) play(script string) error {
	for i, line := range strings.Split(script, "\n") {
		command, _, _ := strings.Cut(line, "#")
		w.run("%s", command)
		if w.failure != nil {
			return fmt.Errorf("%d: %w", i+1, w.failure)
		}
	}
	return nil
}

// An isolated node takes the others for Gone and holds the VIP. It owns no connection here, so no reset has an excuse.
func TestAnIsolatedNodeResetsNothingWheneverItReturns(t *testing.T) {
	t.Parallel()
	const script = `
		nodes a b c
		boot a b c
		serve a b
		wait 3s
		expect owners a b
		partition a b x y | c
		wait %s
		heal
		wait 2s
		expect served-by a b`
	for _, occasion := range []struct {
		name string
		from time.Duration
	}{{"its peers' deaths", goneAfter}, {"its first reminder", 21 * time.Second}} {
		for late := time.Duration(0); late < 200*time.Millisecond; late += probeInterval {
			if err := newWorld(1).play(fmt.Sprintf(script, occasion.from+late)); err != nil {
				t.Errorf("%s after %s, line %v", late, occasion.name, err)
			}
		}
	}
}
