package doctor

import (
	"context"
	"os"

	"github.com/xdplb/xdplb/internal/imagestore"
	"github.com/xdplb/xdplb/manifests"
)

// checkImage looks for the static pod's image, on a node that has the pod.
func (e *exam) checkImage(ctx context.Context) []Finding {
	manifest, _ := os.ReadFile(manifests.PodPath) // A unit needs no image.
	image := manifests.ImageOf(manifest)
	if image == "" || !e.privileged {
		return nil
	}
	about := topic{Image, image}
	store, err := imagestore.Find("/")
	if err != nil {
		return []Finding{about.unchecked(err)}
	}
	switch entry, err := store.Lookup(ctx, image); {
	case err != nil:
		return []Finding{about.unchecked(err)}
	case entry.Present:
		return []Finding{about.ok("%s has it", store.Runtime)}
	case manifests.Pullable(image):
		return []Finding{about.warning("%s lacks it, so the pod starts only if kubelet can pull it", store.Runtime).
			remedy("pull it now, from a registry that does not depend on this cluster")}
	default:
		return []Finding{about.problem("%s lacks it and no registry has it, so kubelet can't start the pod", store.Runtime).
			remedy("run `xdplb install` again, which imports it or says how to")}
	}
}
