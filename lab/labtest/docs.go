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
