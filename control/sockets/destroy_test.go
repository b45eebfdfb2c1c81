package sockets

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/sockdiag"
)

func TestSocketThatCannotBeClosedSparesNoOther(t *testing.T) {
	doomed := make([]sockdiag.Socket, 3)
	for _, test := range []struct {
		able   bool
		closed int
		err    error
	}{{true, 1, nil}, {false, 0, errCannotClose}} {
		answers := []error{unix.EOPNOTSUPP, unix.ENOENT, nil}
		closed, err := destroyAll(doomed, func() (bool, error) { return test.able, nil }, func(sockdiag.Socket) (answer error) {
			answer, answers = answers[0], answers[1:]
			return answer
		})
		if closed != test.closed || !errors.Is(err, test.err) {
			t.Errorf("got %d, %v, want %+v", closed, err, test)
		}
	}
}

func TestAFailureToCloseOneSocketIsReportedAfterTheOthersAreClosed(t *testing.T) {
	socket := make(sockdiag.Socket, 128)
	answers := []error{unix.ENOBUFS, nil, nil}
	closed, err := destroyAll([]sockdiag.Socket{socket, socket, socket}, nil, func(sockdiag.Socket) (answer error) {
		answer, answers = answers[0], answers[1:]
		return answer
	})
	if closed != 2 || !errors.Is(err, unix.ENOBUFS) {
		t.Errorf("got %d, %v, want 2 and the failure", closed, err)
	}
}

func TestFileWithoutANamespaceIsPassedOver(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cni-1234")
	if err := os.WriteFile(path, nil, 0o444); err != nil {
		t.Fatal(err)
	}
	if closed, err := closeIn(path, selection{includes: func(sockdiag.Socket) bool { return false }}); closed != 0 || err != nil {
		t.Errorf("got %d, %v", closed, err)
	}
}
