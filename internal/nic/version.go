package nic

import (
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A version is a kernel's major, minor and patch number.
type version [3]int

func (v version) less(other version) bool { return slices.Compare(v[:], other[:]) < 0 }

type versionRange struct{ from, before version }

func (r versionRange) contains(v version) bool { return !v.less(r.from) && v.less(r.before) }

// runningKernel knows nothing of a distribution's backports, and so errs towards an older kernel.
var runningKernel = sync.OnceValue(func() version {
	var names unix.Utsname
	_ = unix.Uname(&names) // It fails only for a bad pointer.
	return parseVersion(unix.ByteSliceToString(names.Release[:]))
})

// parseVersion leaves the numbers that it can't read at 0.
func parseVersion(release string) (v version) {
	_, _ = fmt.Sscanf(release, "%d.%d.%d", &v[0], &v[1], &v[2])
	return v
}
