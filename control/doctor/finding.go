package doctor

import (
	"fmt"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	maxSubjectSize = 80
	maxSummarySize = 500
)

// A Report is the outcome of an examination. Its JSON is public: add fields, and change none.
type Report struct {
	Findings []Finding `json:"findings"`
}

// Count returns how many findings have the level.
func (r Report) Count(level Level) (count int) {
	for _, finding := range r.Findings {
		if finding.Level == level {
			count++
		}
	}
	return count
}

// A Finding is one thing that was seen. All its text is safe to print.
type Finding struct {
	Level Level `json:"level"`
	Check Check `json:"check"`
	// Subject is the interface, address or port in question, if the check has several.
	Subject string `json:"subject,omitempty"`
	Summary string `json:"summary"`
	// Remedy says what to do. Every warning and problem has one.
	Remedy string `json:"remedy,omitempty"`
}

// A Level is how much a finding matters.
type Level string

// The levels, from best to worst.
const (
	OK      Level = "ok"
	Warning Level = "warning" // deserves a look, or could not be checked
	Problem Level = "problem" // keeps xdplb from doing its job
)

// A Check is what a finding is about.
type Check string

// The checks.
const (
	Privileges Check = "privileges"
	Config     Check = "config"
	Key        Check = "key"
	Agent      Check = "agent"
	Image      Check = "image"
	Kernel     Check = "kernel"
	BPFFS      Check = "bpffs"
	Cgroup     Check = "cgroup2"
	Ports      Check = "ports"
	Interface  Check = "interface"
	Programs   Check = "programs"
	VIP        Check = "vip"
	Peer       Check = "peer"
	Path       Check = "path"
	BGP        Check = "bgp"
	Masters    Check = "masters"
	Backend    Check = "backend"
)

// A topic makes the findings about one subject.
type topic struct {
	check   Check
	subject string
}

func (t topic) ok(format string, args ...any) Finding { return t.finding(OK, format, args...) }

func (t topic) warning(format string, args ...any) ailment {
	return ailment(t.finding(Warning, format, args...))
}

func (t topic) problem(format string, args ...any) ailment {
	return ailment(t.finding(Problem, format, args...))
}

func (t topic) unchecked(err error) Finding {
	return t.warning("not checked: %v", err).remedy("remove that cause, and run `xdplb doctor` again")
}

func (t topic) finding(level Level, format string, args ...any) Finding {
	return Finding{
		Level:   level,
		Check:   t.check,
		Subject: printable.Line(t.subject, maxSubjectSize),
		Summary: printable.Line(fmt.Sprintf(format, args...), maxSummarySize),
	}
}

// An ailment becomes a Finding only by getting its remedy.
type ailment Finding

func (a ailment) remedy(text string) Finding {
	a.Remedy = text
	return Finding(a)
}
