package main

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A colour is an ANSI foreground code.
type colour string

const (
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

const (
	standardColumns, standardRows = 80, 24
	// fewestColumns leaves room for an indent and a word.
	fewestColumns = 20
)

// A screen is what standard output can show. Its columns are never more than the standard's.
type screen struct {
	terminal, colours bool
	columns, rows     int
}

func screenOf(proc process) screen {
	s := screen{columns: standardColumns, rows: standardRows}
	file, isFile := proc.stdout.(*os.File)
	if !isFile || proc.getenv("TERM") == "dumb" {
		return s
	}
	size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ)
	if err != nil {
		return s
	}
	s.terminal, s.colours = true, proc.getenv("NO_COLOR") == ""
	if size.Col > 0 && size.Row > 0 { // A serial line has no size.
		s.columns, s.rows = min(max(int(size.Col), fewestColumns), standardColumns), int(size.Row)
	}
	return s
}

// paint must be used only once text is laid out, since its escapes would count as width.
func (s screen) paint(c colour, text string) string {
	if !s.colours {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

// refresh returns what puts lines in place of the last ones. On a terminal nothing may scroll, so those
// that do not fit are left out, and the last has no line break.
func (s screen) refresh(lines []string) string {
	if !s.terminal {
		return "\n" + strings.Join(lines, "\n") + "\n"
	}
	if len(lines) > s.rows {
		lines = lines[:s.rows]
		if s.rows > 1 {
			lines[s.rows-1] = "(more below)"
		}
	}
	return "\x1b[H\x1b[2J" + strings.Join(lines, "\n")
}
