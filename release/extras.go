package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/internal/archive"
)

// extras are the files that are shipped beside the program.
type extras struct {
	licence, schema archive.File
	monitoring      []archive.File
	completions     completions
}

// completions have the names under which each shell looks for them.
type completions struct{ bash, zsh, fish archive.File }

func gatherExtras(repository string) (extras, error) {
	var errs []error
	read := func(name string) archive.File {
		content, err := os.ReadFile(path.Join(repository, name))
		errs = append(errs, err)
		return archive.File{Name: path.Base(name), Content: content}
	}
	gathered := extras{
		licence:    read("LICENSE"),
		schema:     read("manifests/config.schema.json"),
		monitoring: []archive.File{read("manifests/alerts.yaml"), read("manifests/dashboard.json"), read("manifests/podmonitor.yaml"), read("manifests/prometheusrule.yaml")},
	}
	err := errors.Join(errs...)
	if err != nil {
		return extras{}, fmt.Errorf("%w; run this in the repository's root", err)
	}
	gathered.completions, err = makeCompletions()
	return gathered, err
}

// makeCompletions returns what `xdplb completion` prints. Those scripts ask the program for its commands and flags, so
// they depend on its name alone.
func makeCompletions() (completions, error) {
	const withDescriptions = true
	program := &cobra.Command{Use: "xdplb"}
	var bash, zsh, fish bytes.Buffer
	err := errors.Join(
		program.GenBashCompletionV2(&bash, withDescriptions),
		program.GenZshCompletion(&zsh),
		program.GenFishCompletion(&fish, withDescriptions),
	)
	return completions{
		bash: archive.File{Name: "xdplb", Content: bash.Bytes()},
		zsh:  archive.File{Name: "_xdplb", Content: zsh.Bytes()},
		fish: archive.File{Name: "xdplb.fish", Content: fish.Bytes()},
	}, err
}
