package agent

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// keptEvents is how many of the latest events `status` can show.
const keptEvents = 32

// A Journal logs each change once, and keeps the latest for `status`. Its exported methods are safe for concurrent use.
type Journal struct {
	log *zap.Logger

	mutex  sync.Mutex
	events []admin.Event

	// The loop compares each view, and each list of warnings, with the last.
	vips     map[netip.Addr]*vipHistory
	warnings []string
}

type vipHistory struct {
	passive     string
	holder      table.MemberID // the latest, even while there is none
	holderSince time.Time
	failovers   uint64
	backends    map[backendKey]plan.BackendView
}

type backendKey struct {
	port   table.PortID
	member table.MemberID
}

// NewJournal returns an empty one.
func NewJournal(log *zap.Logger) *Journal {
	return &Journal{log: log, vips: map[netip.Addr]*vipHistory{}}
}

// Record notes an event that has just happened.
func (j *Journal) Record(event admin.Event) {
	event.Time = time.Now()
	j.mutex.Lock()
	j.events = append(j.events[max(0, len(j.events)+1-keptEvents):], event)
	j.mutex.Unlock()

	var fields []zap.Field
	if event.VIP.IsValid() {
		fields = append(fields, zap.Stringer("vip", event.VIP))
	}
	if event.Service != "" {
		fields = append(fields, zap.String("service", event.Service))
	}
	if event.Member.IsValid() {
		fields = append(fields, zap.Stringer("member", event.Member))
	}
	if event.Cause != "" {
		fields = append(fields, zap.String("cause", event.Cause))
	}
	j.log.Info(event.Change, fields...)
}

// Repaired notes that other software's change has been undone.
func (j *Journal) Repaired(what string) {
	j.Record(admin.Event{Change: "repaired", Cause: "something had removed or changed " + what})
}

func (j *Journal) recent() []admin.Event {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	return append([]admin.Event{}, j.events...)
}

// warn logs the warnings that are new.
func (j *Journal) warn(warnings []string) {
	for _, warning := range warnings {
		if !slices.Contains(j.warnings, warning) {
			j.log.Warn(warning)
		}
	}
	j.warnings = warnings
}

// compare records how the views differ from the last, and notes in them since when each backend is as it is.
func (j *Journal) compare(now time.Time, views []plan.VIPView) {
	histories := make(map[netip.Addr]*vipHistory, len(views))
	for _, view := range views {
		history := j.vips[view.Address]
		if history == nil {
			history = &vipHistory{passive: plan.PassiveStarting}
		}
		histories[view.Address] = history

		switch view.Passive {
		case history.passive:
		case "":
			j.Record(admin.Event{VIP: view.Address, Change: "VIP active"})
		default:
			j.Record(admin.Event{VIP: view.Address, Change: "VIP passive", Cause: view.Passive})
		}
		history.passive = view.Passive
		j.compareBackends(now, history, view)
		j.compareHolder(now, history, view)
	}
	j.vips = histories
}

func (j *Journal) compareBackends(now time.Time, history *vipHistory, view plan.VIPView) {
	backends := make(map[backendKey]plan.BackendView, len(history.backends))
	for _, service := range view.Services {
		for i, backend := range service.Backends {
			key := backendKey{service.PortID(), backend.Member}
			last, known := history.backends[key]
			// Every member starts out Suspect, which is no news.
			if !known && backend.State == table.StateSuspect {
				continue
			}
			if last.Path != backend.Path && backend.Path != "" && (last.Path != "" || backend.Path != plan.PathDirect) {
				j.Record(admin.Event{
					VIP: view.Address, Service: service.Name, Member: backend.Member,
					Change: "path " + string(backend.Path), Cause: backend.PathReason,
				})
			}
			backend.Since = last.Since
			if last.State != backend.State || last.Reason != backend.Reason {
				backend.Since = now
				j.Record(admin.Event{
					VIP: view.Address, Service: service.Name, Member: backend.Member,
					Change: "backend " + string(backend.State), Cause: backend.Reason,
				})
			}
			backends[key], service.Backends[i] = backend, backend
		}
	}
	history.backends = backends
}

func (j *Journal) compareHolder(now time.Time, history *vipHistory, view plan.VIPView) {
	if !view.Holder.IsValid() || view.Holder == history.holder {
		return
	}
	event := admin.Event{VIP: view.Address, Member: view.Holder, Change: "new holder"}
	if history.holder.IsValid() {
		history.failovers++
		event.Cause = history.holder.String() + " " + whyReplaced(view, history.holder)
	}
	history.holder, history.holderSince = view.Holder, now
	j.Record(event)
}

func whyReplaced(view plan.VIPView, holder table.MemberID) string {
	i := slices.IndexFunc(view.Members, func(m plan.MemberView) bool { return m.ID == holder })
	switch {
	case i < 0 || !view.Members[i].Live:
		return "is silent"
	case !view.Members[i].Agent:
		return "has no agent"
	case view.Members[i].Drained:
		return "is drained"
	default:
		return "is outranked"
	}
}

// describe adds the VIP's history to its view.
func (j *Journal) describe(view plan.VIPView) admin.VIP {
	vip := admin.VIP{VIPView: view, Connections: map[uint16]int{}, UDPFlows: map[uint16]int{}}
	if history := j.vips[view.Address]; history != nil {
		vip.Failovers = history.failovers
		if view.Holder.IsValid() {
			vip.HolderSince = history.holderSince
		}
	}
	return vip
}
