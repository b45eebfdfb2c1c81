package config

import (
	"math"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	minDuration = time.Millisecond
	maxDuration = time.Hour
)

var (
	interfaceName = regexp.MustCompile(`^[!-.0-9;-~]{1,15}$`) // as the kernel has it: no space, slash or colon
	serviceName   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)
	requestPath   = regexp.MustCompile(`^/[!-"$-~]*$`) // no space or #
	bareNumber    = regexp.MustCompile(`^[0-9]+(\.[0-9]+)?$`)
)

// choice reads one of a fixed set of words, in any case. The first is the default.
func choice[T ~string](d *decoder, v value, words ...T) T {
	text, ok := d.text(v)
	if !ok {
		return words[0]
	}
	if word := T(strings.ToLower(text)); slices.Contains(words, word) {
		return word
	}
	names := make([]string, len(words))
	for i, word := range words {
		names[i] = string(word)
	}
	d.failf(v, "%s is not known; use one of %s", quote(text), strings.Join(names, ", "))
	return words[0]
}

func (d *decoder) boolean(v value, fallback bool) bool {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
		return false
	}
	d.failf(v, "%s is not known; use true or false", quote(text))
	return fallback
}

func number[T ~uint8 | ~uint16 | ~uint32](d *decoder, v value, least, most, fallback T) T {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	n, err := strconv.ParseUint(text, 10, 64)
	switch {
	case err != nil || n < uint64(least) || n > uint64(most):
		d.failf(v, "%s is not a whole number from %d to %d; write one such as %d", quote(text), least, most, fallback)
	case text[0] == '0' && n != 0:
		d.failf(v, "%s is ambiguous, as YAML may read a leading zero as octal; write %d", quote(text), n)
	}
	return T(n)
}

func (d *decoder) port(v value, fallback uint16) uint16 {
	return number(d, v, 1, math.MaxUint16, fallback)
}

func (d *decoder) duration(v value, fallback time.Duration) time.Duration {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	duration, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
	switch {
	case bareNumber.MatchString(text):
		d.failf(v, "%s has no unit; write %s or %s", quote(text), quote(text+"ms"), quote(text+"s"))
	case err != nil:
		d.failf(v, "%s is not a duration; write one such as %s, in ms, s or m", quote(text), fallback)
	case duration < minDuration || duration > maxDuration:
		d.failf(v, "%s is out of range; choose from 1ms to 1h", quote(text))
	}
	return duration
}

func (d *decoder) interfaceName(v value, fallback string) string {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	if !interfaceName.MatchString(text) {
		d.failf(v, `%s cannot name an interface; use a name that "ip link" shows, such as eth0`, quote(text))
	}
	return text
}

func (d *decoder) serviceName(v value, fallback string) string {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	if !serviceName.MatchString(text) {
		d.failf(v, "%s cannot name a service; use a letter or digit, then up to 62 letters, digits, dots, - and _", quote(text))
	}
	return text
}

func (d *decoder) requestPath(v value, fallback string) string {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	if _, err := url.ParseRequestURI(text); err != nil || !requestPath.MatchString(text) {
		d.failf(v, "%s is not the path of a URL; start with / and percent-encode odd characters, as in /readyz", quote(text))
	}
	return text
}

// filePath returns an absolute path. A relative one in a file starts at that file's directory, so that the file
// means the same wherever the agent is started.
func (d *decoder) filePath(v value, fallback string) string {
	text, ok := d.text(v)
	if !ok {
		return fallback
	}
	if text[0] == '~' || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		d.failf(v, "%s starts with ~ or holds an unprintable character; write the full path", quote(text))
	}
	if v.line > 0 && !filepath.IsAbs(text) {
		text = filepath.Join(filepath.Dir(v.origin), text)
	}
	path, err := filepath.Abs(text)
	if err != nil {
		d.failf(v, "%v; write the full path", err)
	}
	if len(path) > maxValueSize {
		d.failf(v, "the full path is longer than the limit of %d bytes; move the file", maxValueSize)
	}
	return path
}
