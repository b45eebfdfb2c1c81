package install_test

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/install"
	"github.com/xdplb/xdplb/lab/labtest"
)

var configBlock = regexp.MustCompile("(?s)```yaml\n(vips:.*?)```")

func TestDocumentedConfigsInstall(t *testing.T) {
	for _, page := range []string{"systemd.md", "migrating.md", "cnis.md"} {
		blocks := configBlock.FindAllSubmatch(labtest.Must(os.ReadFile("../docs/"+page))(t), -1)
		if len(blocks) == 0 {
			t.Errorf("%s shows no config", page)
		}
		for _, block := range blocks {
			path := filepath.Join(t.TempDir(), "config.yaml")
			labtest.Check(t, os.WriteFile(path, block[1], 0o644))
			request := install.Request{Root: install.Root(t.TempDir()), Source: config.Source{Path: path}, Version: "v1"}
			if _, err := request.Plan(); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
