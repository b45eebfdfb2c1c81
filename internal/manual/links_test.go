package manual

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"unicode/utf8"
)

var (
	fencedCode   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	inlineCode   = regexp.MustCompile("`[^`\n]*`")
	link         = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInAnchors = regexp.MustCompile(`[^\pL\pN_ -]`)
	// A mention that goes on to name a repository is of that one's page.
	mention = regexp.MustCompile(`\b(docs/[\w/-]+\.md(?:#[\w-]+)?)( in github\.com/)?`)
)

// untracked are the directories of git and of the build.
var untracked = []string{".git", ".cache", "bin", "dist"}

func TestLinksAndMentionsResolve(t *testing.T) {
	for _, problem := range brokenReferences(t, os.DirFS("../..")) {
		t.Error(problem)
	}
}

func TestBrokenReferencesAreFound(t *testing.T) {
	const page = "docs/" + "a.md" // in two parts, or this file would mention it
	got := brokenReferences(t, fstest.MapFS{
		page: {Data: []byte("## How `auto` can't\n```\n# Comment\n[x](fenced.md)\n```\n" +
			"[x](#how-auto-cant) [x](#comment) [x](../main.go) [x](b.md) `[x](code.md)` [x](https://example.com/c.md)\n")},
		"main.go": {Data: []byte("// " + page + "#how-auto-cant, " + page + "#gone, and " + page + "#theirs in github.com/other")},
	})
	want := []string{
		page + ": #comment: no such heading",
		page + ": b.md: no such file",
		"main.go: " + page + "#gone: no such heading",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// brokenReferences checks the links in Markdown files, and the mentions of pages in all text files.
func brokenReferences(t *testing.T, tree fs.FS) (problems []string) {
	t.Helper()
	for _, name := range filesOf(t, tree) {
		content, err := fs.ReadFile(tree, name)
		if err != nil {
			t.Fatal(err)
		}
		if !utf8.Valid(content) {
			continue
		}
		check := func(directory, reference string) {
			file, anchor, _ := strings.Cut(reference, "#")
			target := name
			if file != "" {
				target = path.Join(directory, file)
			}
			if problem := resolve(tree, target, anchor); problem != "" {
				problems = append(problems, fmt.Sprintf("%s: %s: %s", name, reference, problem))
			}
		}
		if path.Ext(name) == ".md" {
			for _, reference := range relativeLinks(string(content)) {
				check(path.Dir(name), reference)
			}
			// What is left is the mentions outside links.
			content = link.ReplaceAll(content, nil)
		}
		for _, match := range mention.FindAllStringSubmatch(string(content), -1) {
			if match[2] == "" {
				check(".", match[1])
			}
		}
	}
	return problems
}

// filesOf does not ask git, which refuses root in another user's checkout.
func filesOf(t *testing.T, tree fs.FS) (names []string) {
	t.Helper()
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains(untracked, name):
			return fs.SkipDir
		case entry.Type().IsRegular():
			names = append(names, name)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return names
}

func relativeLinks(markdown string) (references []string) {
	prose := inlineCode.ReplaceAllString(fencedCode.ReplaceAllString(markdown, ""), "")
	for _, match := range link.FindAllStringSubmatch(prose, -1) {
		if !strings.Contains(match[1], "://") {
			references = append(references, match[1])
		}
	}
	return references
}

// resolve says what is missing, if anything. It makes anchors of headings as GitHub does.
func resolve(tree fs.FS, file, anchor string) (problem string) {
	if _, err := fs.Stat(tree, file); err != nil {
		return "no such file"
	}
	if anchor == "" {
		return ""
	}
	content, err := fs.ReadFile(tree, file)
	if err != nil {
		return err.Error()
	}
	for _, match := range heading.FindAllStringSubmatch(fencedCode.ReplaceAllString(string(content), ""), -1) {
		words := notInAnchors.ReplaceAllString(strings.ToLower(match[1]), "")
		if strings.ReplaceAll(words, " ", "-") == anchor {
			return ""
		}
	}
	return "no such heading"
}
