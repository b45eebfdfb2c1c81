// Package report keeps the benchmarks' figures, and turns them into tables, verdicts and charts.
package report

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

// A Measure is what a figure is of. It is unique over all parts.
type Measure string

// A Contender is whom a figure is of.
type Contender string

// A Figure is one contender's result in one measure.
type Figure struct {
	Measure   Measure   `json:"measure"`
	Contender Contender `json:"contender"`
	Summary
}

// A Part is figures that were measured together, and are replaced together.
type Part struct {
	Machine string `json:"machine"`
	Date    string `json:"date"`
	// Quick marks a trial, with too few rounds to rely on.
	Quick bool `json:"quick,omitempty"`
	// Peers names the version of each other program, or what to do about its absence.
	Peers   map[string]string `json:"peers,omitempty"`
	Figures []Figure          `json:"figures"`

	samples [][]float64 // of each figure
}

// Record adds a sample to a figure.
func (p *Part) Record(measure Measure, contender Contender, sample float64) {
	i := p.index(measure, contender)
	if i < 0 {
		i = len(p.Figures)
		p.Figures, p.samples = append(p.Figures, Figure{Measure: measure, Contender: contender}), append(p.samples, nil)
	}
	p.samples[i] = append(p.samples[i], sample)
	p.Figures[i].Summary = summarise(p.samples[i])
}

// Samples returns those that this run has recorded for a figure.
func (p *Part) Samples(measure Measure, contender Contender) []float64 {
	if i := p.index(measure, contender); i >= 0 {
		return p.samples[i]
	}
	return nil
}

func (p *Part) index(measure Measure, contender Contender) int {
	return slices.IndexFunc(p.Figures, func(f Figure) bool { return f.Measure == measure && f.Contender == contender })
}

// Results are the latest run of each part, by name.
type Results map[string]*Part

// Load reads results. A file that does not exist has none.
func Load(path string) (Results, error) {
	results := Results{}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return results, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &results)
	}
	for name, part := range results {
		if part == nil {
			err = cmp.Or(err, fmt.Errorf("part %q is empty", name))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read %s, which can be deleted to start afresh: %w", path, err)
	}
	return results, nil
}

// Encode returns what Load reads.
func (r Results) Encode() (string, error) {
	data, err := json.MarshalIndent(r, "", "  ")
	return string(data) + "\n", err
}

// Find returns a figure, and whether it was measured.
func (r Results) Find(measure Measure, contender Contender) (Summary, bool) {
	for _, part := range r {
		if i := part.index(measure, contender); i >= 0 {
			return part.Figures[i].Summary, true
		}
	}
	return Summary{}, false
}
