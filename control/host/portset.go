package host

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
)

// A portSpan includes both of its ends.
type portSpan struct{ first, last uint16 }

// A portSet says for each port whether it is in the set. As text it is the kernel's list, such as "80,8000-8080".
type portSet [1 << 16]bool

// maxPortSetText has room for every other port.
const maxPortSetText = 1 << 15 * len("65535-65535,")

// readAtOnce is for a sysctl, which ends after the first read, however little that had room for.
func readAtOnce(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text := make([]byte, maxPortSetText)
	size, err := file.Read(text)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return text[:size], err
}

func readPortSet(path string) (portSet, error) {
	text, err := readAtOnce(path)
	if err != nil {
		return portSet{}, err
	}
	var set portSet
	for item := range strings.FieldsSeq(strings.ReplaceAll(string(text), ",", " ")) {
		span, err := parsePortSpan(item)
		if err != nil {
			return portSet{}, fmt.Errorf("read %s: %w", path, err)
		}
		set.add(span)
	}
	return set, nil
}

func parsePortSpan(text string) (portSpan, error) {
	firstText, lastText, isRange := strings.Cut(text, "-")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 16)
	last, lastErr := strconv.ParseUint(lastText, 10, 16)
	if firstErr != nil || lastErr != nil || first > last {
		return portSpan{}, fmt.Errorf("%q is no port or range of ports", text)
	}
	return portSpan{uint16(first), uint16(last)}, nil
}

// within returns the part of the set that a span covers, and not a copy.
func (s *portSet) within(span portSpan) []bool { return s[span.first : int(span.last)+1] }

func (s *portSet) add(span portSpan) {
	part := s.within(span)
	for i := range part {
		part[i] = true
	}
}

func (s *portSet) with(span portSpan) portSet {
	grown := *s
	grown.add(span)
	return grown
}

func (s *portSet) write(path string) error {
	var spans []string
	for port := 0; port < len(s); port++ {
		if !s[port] {
			continue
		}
		first := port
		for port+1 < len(s) && s[port+1] {
			port++
		}
		spans = append(spans, fmt.Sprintf("%d-%d", first, port))
	}
	// The newline alone clears the sysctl, which a write of nothing would not.
	return os.WriteFile(path, []byte(strings.Join(spans, ",")+"\n"), 0o600)
}
