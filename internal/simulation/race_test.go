//go:build race

package simulation

// The race detector slows the simulation tenfold, so it gets less to do.
const (
	defaultSeeds = 50
	raceDetector = true
)
