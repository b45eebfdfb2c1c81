package manifests

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	// LocalRepository names the image that `xdplb install` and `make image` build. It is under localhost so that
	// a node which lacks the image can never pull a stranger's in its place.
	LocalRepository = "localhost/xdplb"

	// ImageBinary is where the image holds its one file.
	ImageBinary = "/usr/bin/xdplb"

	maxShownText = 256
)

var (
	imagePattern = regexp.MustCompile(`^([a-zA-Z0-9.-]+(:[0-9]+)?/|\[[0-9a-fA-F:]+\](:[0-9]+)?/)?` + // registry
		`[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?$`)
	notInTag = regexp.MustCompile(`[^\w.-]`)
)

// Tag returns the image tag of a version of xdplb.
func Tag(version string) string { return notInTag.ReplaceAllString(version, "_") }

// LocalImage returns the name that a version's image has on a node.
func LocalImage(version string) string { return LocalRepository + ":" + Tag(version) }

// Pullable reports whether kubelet may be able to fetch an image that the node lacks.
func Pullable(image string) bool { return !strings.HasPrefix(image, "localhost/") }

func checkImage(image string) error {
	if !imagePattern.MatchString(image) {
		return fmt.Errorf(`"%s" is not an image name; give --image one such as registry.example.com/xdplb:v1.0.0`, show(image))
	}
	return nil
}

func show(text string) string { return printable.Line(text, maxShownText) }
