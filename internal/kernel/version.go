// Package kernel tells which Linux is running, for the faults that can't be probed for.
package kernel

import (
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A Version is a kernel's major, minor and patch number.
type Version [3]int

// Before reports whether it is older than the other.
func (v Version) Before(other Version) bool { return slices.Compare(v[:], other[:]) < 0 }

// A Range of versions includes its first and not its last.
type Range struct{ From, Before Version }

// Contains reports whether the version is in the range.
func (r Range) Contains(v Version) bool { return !v.Before(r.From) && v.Before(r.Before) }

// Running knows nothing of a distribution's backports, and so errs towards an older kernel.
func Running() Version { return running() }

var running = sync.OnceValue(func() Version {
	var names unix.Utsname
	_ = unix.Uname(&names) // It fails only for a bad pointer.
	return Parse(unix.ByteSliceToString(names.Release[:]))
})

// Parse reads a release as uname gives it, and leaves the numbers that it can't read at 0.
func Parse(release string) (v Version) {
	_, _ = fmt.Sscanf(release, "%d.%d.%d", &v[0], &v[1], &v[2])
	return v
}
