package main

import (
	"fmt"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"github.com/xdplb/xdplb/control/printable"
)

// maxParagraphSize is beyond any text of xdplb's own.
const maxParagraphSize = 1000

// A sheet collects lines that fit a screen's width. It counts bytes, since no character has fewer of those than of columns.
type sheet struct {
	screen
	lines []string
}

// add wraps a paragraph. Its further lines are indented more than its first.
func (s *sheet) add(format string, args ...any) {
	text := printable.Line(fmt.Sprintf(format, args...), maxParagraphSize)
	indent := strings.Repeat(" ", len(text)-len(strings.TrimLeft(text, " "))+2)
	for len(text) > s.columns {
		end := breakPoint(text, len(indent), s.columns)
		s.lines = append(s.lines, strings.TrimRight(text[:end], " "))
		text = indent + strings.TrimLeft(text[end:], " ")
	}
	s.lines = append(s.lines, strings.TrimRight(text, " "))
}

// breakPoint returns where to end a line that is too long: between words, or else after a slash, or else between characters.
func breakPoint(text string, indent, columns int) int {
	if space := strings.LastIndexByte(text[:columns+1], ' '); space > indent {
		return space
	}
	if slash := strings.LastIndexByte(text[:columns], '/'); slash > indent {
		return slash + 1
	}
	for !utf8.RuneStart(text[columns]) {
		columns--
	}
	return columns
}

// addMarked is add, with the first appearance of label in a colour.
func (s *sheet) addMarked(c colour, label, format string, args ...any) {
	first := len(s.lines)
	s.add(format, args...)
	s.lines[first] = strings.Replace(s.lines[first], label, s.paint(c, label), 1)
}

// aligned pads the cells of rows, which tabs separate, so that they form columns.
func aligned(rows []string) []string {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, strings.Join(rows, "\n"))
	_ = columns.Flush() // A Builder does not fail.
	return strings.Split(text.String(), "\n")[:len(rows)]
}
