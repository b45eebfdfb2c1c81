package labtest

import (
	"os"
	"strings"
	"testing"
)

// Example returns the first block of a Markdown file that is fenced as that language, so that a test runs what the page shows.
func Example(t testing.TB, page, language string) string {
	t.Helper()
	_, rest, found := strings.Cut(string(Must(os.ReadFile(page))(t)), "```"+language+"\n")
	if !found {
		t.Fatalf("%s shows no %s", page, language)
	}
	block, _, _ := strings.Cut(rest, "```")
	return block
}

// ExamplesUnder returns the blocks of a language in one section of a page, of which there must be some.
func ExamplesUnder(t testing.TB, page, heading, language string) (blocks []string) {
	t.Helper()
	_, section, _ := strings.Cut(string(Must(os.ReadFile(page))(t)), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, rest := range strings.Split(section, "```"+language+"\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		blocks = append(blocks, block)
	}
	if len(blocks) == 0 {
		t.Fatalf("%s shows no %s under %q", page, language, heading)
	}
	return blocks
}
