package health

import (
	"context"
	"fmt"
	"syscall"
	"testing"
)

func TestOutcomeDoesNotDependOnTheWording(t *testing.T) {
	silent, refusal := connectFailure(context.DeadlineExceeded), connectFailure(fmt.Errorf("dial: %w", syscall.ECONNREFUSED))
	for name, test := range map[string]struct {
		attempts []attempt
		want     Outcome
	}{
		"a pass":                    {[]attempt{pass()}, Passed},
		"a bad answer":              {[]attempt{answer("/", 500, "")}, Failed},
		"no answer to the request":  {[]attempt{requestFailure("/", context.DeadlineExceeded)}, Failed},
		"no descriptor to ask with": {[]attempt{connectFailure(syscall.EMFILE)}, Failed},
		"a refusal":                 {[]attempt{refusal}, Refused},
		"no route to the host":      {[]attempt{connectFailure(syscall.EHOSTUNREACH)}, Unroutable},
		"no route to the network":   {[]attempt{connectFailure(syscall.ENETUNREACH)}, Unroutable},
		"no answer to the SYN":      {[]attempt{silent}, Silent},
		"one pass after silence":    {[]attempt{silent, pass()}, Failed},
		"two passes after refusal":  {[]attempt{refusal, pass(), pass()}, Passed},
	} {
		var v verdict
		for _, seen := range test.attempts {
			v.record(seen)
		}
		status := v.status
		status.Reason = "other words"
		listening := test.want == Passed || test.want == Failed
		if status.Outcome() != test.want || status.Silent() != (test.want == Silent) || status.Listening() != listening {
			t.Errorf("%s: %+v has the outcome %d, want %d", name, status, status.Outcome(), test.want)
		}
	}
}
