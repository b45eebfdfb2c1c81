package plan

import (
	"testing"
	"time"
)

func TestASilentMembersRouteIsOutbidAtOnceOnlyIfItHadNoAgent(t *testing.T) {
	now := time.Unix(1, 0)
	for hadAgent, want := range map[bool]uint8{true: 0, false: 1} {
		silent := &peer{
			record:  &record{report: &Report{}, agentAnswers: hadAgent, lastAlive: now},
			vip:     &VIPReport{Announced: true},
			contact: contact{answered: true},
			verdict: verdict{reach: reachSuspect},
		}
		members := peers{all: []*peer{silent}}
		if got := members.preferenceOf(now, 100, time.Minute, false).Outlived; got != want {
			t.Errorf("with an agent %t: %d members are outlived, want %d", hadAgent, got, want)
		}
	}
}

func TestAMemberWithoutAnAgentIsOutbidOnceAnotherFallsSilent(t *testing.T) {
	now := time.Unix(1000, 0)
	const second, never = time.Second, time.Hour
	outbid, yields := Preference{Outlived: 1}, Preference{Rank: 1}
	for name, c := range map[string]struct {
		other reach
		// How long ago the one had an agent, and the other was silent and was not Gone.
		agent, silent, alive time.Duration
		tied                 bool
		want                 Preference
	}{
		"all answer":                      {reachLive, second, never, 0, false, yields},
		"one is silent":                   {reachSuspect, second, 0, 0, false, outbid},
		"one has just come back":          {reachLive, second, second, 0, false, outbid},
		"one is dead, and counts as much": {reachGone, 3 * second, 0, second, false, outbid},
		"its agent knew of that death":    {reachGone, second, 0, never, false, yields},
		"its route has expired":           {reachSuspect, never, 0, 0, false, yields},
		"under NAT":                       {reachSuspect, second, 0, 0, true, yields},
	} {
		report, announced := &Report{Priority: 150, Revision: 1}, &VIPReport{Announced: true}
		members := peers{all: []*peer{
			{record: &record{report: report, agentSeen: now.Add(-c.agent), lastAlive: now}, vip: announced, verdict: verdict{reach: reachLive}},
			{
				record: &record{report: report, agentAnswers: true, lastSilent: now.Add(-c.silent), lastAlive: now.Add(-c.alive)},
				vip:    announced, verdict: verdict{reach: c.other},
			},
		}}
		if got := members.preferenceOf(now, 100, time.Minute, c.tied); got != c.want {
			t.Errorf("%s: %+v, want %+v", name, got, c.want)
		}
	}
}

func TestARestartedAgentOutbidsADeadMemberThatItKnowsOnlyFromItsTable(t *testing.T) {
	now := time.Unix(1, 0)
	members := peers{all: []*peer{{record: &record{report: &Report{}, lastAlive: now}, vip: &VIPReport{}, verdict: verdict{reach: reachGone}}}}
	if got := members.preferenceOf(now, 100, time.Minute, false); got.Outlived != 1 {
		t.Errorf("its preference is %+v", got)
	}
}

func TestADeadMemberIsOutbidUntilItAnnouncesAgain(t *testing.T) {
	now := time.Unix(1000, 0)
	for announces, want := range map[bool]uint8{false: 1, true: 0} {
		known := &record{report: &Report{Revision: 1}, agentAnswers: true, lastAlive: now}
		members := peers{all: []*peer{
			{record: known, vip: &VIPReport{Announced: true}, verdict: verdict{reach: reachGone}, shadowed: true},
			{record: known, vip: &VIPReport{Announced: announces}, verdict: verdict{reach: reachLive}},
		}}
		if got := members.preferenceOf(now, 100, time.Minute, false).Outlived; got != want {
			t.Errorf("if it announces %t: %d members are outlived, want %d", announces, got, want)
		}
	}
}
