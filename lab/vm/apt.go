package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// An archive is apt's view of one Debian release on one architecture. It uses the machine's mirrors,
// but lists of its own, so that the machine needs neither that release nor that architecture.
type archive struct{ directory string }

// archiveSettings also keep the machine's hooks from running after an update.
const archiveSettings = `
#clear APT::Architectures;
#clear APT::Update;
APT::Architecture "%[2]s";
APT::Architectures { "%[2]s"; };
Dir::Cache "%[1]s";
Dir::State::Lists "%[1]s/lists";
Dir::State::status "/dev/null";
Dir::Etc::SourceList "%[1]s/sources.list";
Dir::Etc::SourceParts "/dev/null";
`

// openArchive downloads the package lists into an empty directory.
func openArchive(ctx context.Context, directory, codename string, arch Architecture) (archive, error) {
	var sources string
	for label, suite := range map[string]string{"Debian": codename, "Debian-Security": codename + "-security"} {
		mirror, err := mirrorOf(ctx, label)
		if err != nil {
			return archive{}, err
		}
		sources += fmt.Sprintf("deb [target=Packages] %s %s main\n", mirror, suite)
	}
	err := errors.Join(
		os.MkdirAll(filepath.Join(directory, "lists", "partial"), 0o755),
		os.WriteFile(filepath.Join(directory, "sources.list"), []byte(sources), 0o644),
		os.WriteFile(filepath.Join(directory, "apt.conf"), fmt.Appendf(nil, archiveSettings, directory, arch), 0o644),
	)
	if err != nil {
		return archive{}, err
	}
	a := archive{directory}
	_, err = a.run(ctx, "apt-get", "update", "--error-on=any")
	return a, err
}

// mirrorOf returns where the machine gets the repository with that label.
func mirrorOf(ctx context.Context, label string) (string, error) {
	mirrors, err := output(exec.CommandContext(ctx, "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: "+label))
	if err != nil {
		return "", err
	}
	first, _, _ := strings.Cut(string(mirrors), "\n")
	if first == "" {
		return "", fmt.Errorf("apt knows no repository labelled %s: use Debian, and run `apt-get update`", label)
	}
	return first, nil
}

func (a archive) run(ctx context.Context, program string, arguments ...string) ([]byte, error) {
	command := exec.CommandContext(ctx, program, append([]string{"--config-file=apt.conf"}, arguments...)...)
	command.Dir = a.directory
	return output(command)
}

// unpack downloads a package, and extracts its files into a directory.
func (a archive) unpack(ctx context.Context, name, into string) error {
	if _, err := a.run(ctx, "apt-get", "download", name); err != nil {
		return err
	}
	packages, _ := filepath.Glob(filepath.Join(a.directory, name+"_*.deb"))
	if len(packages) != 1 {
		return fmt.Errorf("apt-get downloaded %d packages for %s", len(packages), name)
	}
	_, err := output(exec.CommandContext(ctx, "dpkg-deb", "--extract", packages[0], into))
	return err
}
