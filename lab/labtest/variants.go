package labtest

import (
	"hash/crc32"
	"testing"
)

// Variants returns the setups that a test is to be repeated in. Under -short that is one of them, which follows from
// the test's name, so that tests differ in it and runs do not.
func Variants[Setup any](t testing.TB, all ...Setup) []Setup {
	if !testing.Short() {
		return all
	}
	chosen := crc32.ChecksumIEEE([]byte(t.Name())) % uint32(len(all))
	return all[chosen : chosen+1]
}
