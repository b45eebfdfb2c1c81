package signs

import (
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
)

func TestManyServicesOnFewMachinesDoNotSlowTheQuestions(t *testing.T) {
	request := Request{GoneAfter: goneAfter, ProbeInterval: 20 * time.Millisecond}
	for range config.MaxServices {
		for host := range 5 {
			request.Queries = append(request.Queries, plan.LifeQuery{Address: ipv4Family.address(0, 11+host)})
		}
	}
	if rest := paceOf(request).rest; rest >= goneAfter/4 {
		t.Errorf("an answer lapses in the %v before the next question", rest)
	}
}
