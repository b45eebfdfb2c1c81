package health

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"

	"github.com/xdplb/xdplb/control/printable"
)

// MaxReasonSize bounds Status.Reason, in bytes.
const MaxReasonSize = 128

// maxNamedChecks is how many of an apiserver's failed checks a reason names; a starting one fails dozens.
const maxNamedChecks = 2

func reason(text string) string {
	return printable.Line(text, MaxReasonSize)
}

func pass() attempt {
	return attempt{passed, Status{Healthy: true}}
}

func failure(text string) attempt {
	return attempt{failed, Status{Reason: reason(text)}}
}

func connectFailure(err error) attempt {
	if isTimeout(err) {
		return attempt{timedOut, Status{Failure: Silent, Reason: "connect timed out", Unreachable: true}}
	}
	seen := failure(cause(err))
	switch errno, _ := errors.AsType[syscall.Errno](err); errno {
	case syscall.ECONNREFUSED:
		seen.status.Failure = Refused
	case syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.EHOSTDOWN:
		seen.status.Failure, seen.status.Unreachable = Unroutable, true
	default:
	}
	return seen
}

func requestFailure(path string, err error) attempt {
	if isTimeout(err) {
		return attempt{timedOut, Status{Reason: reason(path + ": timed out")}}
	}
	return failure(path + ": " + cause(err))
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}

// cause describes err without the source port, which would make every failure look like a new one.
func cause(err error) string {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return opErr.Err.Error()
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return "connection closed before the answer"
	}
	return err.Error()
}

func isSuccess(code int) bool {
	return code >= http.StatusOK && code < http.StatusMultipleChoices
}

// answer judges an HTTP response.
func answer(path string, code int, body string) attempt {
	if isSuccess(code) {
		return pass()
	}
	text := fmt.Sprintf("%s: %d", path, code)
	if code == http.StatusUnauthorized || code == http.StatusForbidden {
		seen := failure(text + "; if this lasts, give the check certFile and keyFile, or tokenFile")
		seen.status.Unauthorized = true
		return seen
	}
	if names := failedChecks(body); names != "" {
		text += ", " + names + " failed"
	}
	return failure(text)
}

// failedChecks names the checks in a Kubernetes health page's lines of the form "[-]etcd failed: reason withheld".
func failedChecks(body string) string {
	var names []string
	for line := range strings.Lines(body) {
		if rest, ok := strings.CutPrefix(line, "[-]"); ok {
			name, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			names = append(names, name)
		}
	}
	if more := len(names) - maxNamedChecks; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNamedChecks], ", "), more)
	}
	return strings.Join(names, " and ")
}
