package control

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/internal/attachmode"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// An attacher keeps the dataplane on exactly the interfaces that have a VIP.
type attacher struct {
	*node
	// modes has the interfaces on which the dataplane is known to run.
	modes map[table.Ifindex]loader.Mode
	// asked is the config's choice when the modes were picked.
	asked   config.Attach
	choices map[table.Ifindex]*choice
}

// A choice is why an interface was last given its mode.
type choice struct {
	reason string
	trial  *trial // nil unless native XDP has yet to show that it works
	// nativeIsMute says that it has failed that trial.
	nativeIsMute bool
	// preceded says that another's tc program ran first, when the attachment was last inspected.
	preceded bool
}

func (c choice) String() string {
	text := c.reason
	if c.trial != nil {
		text += "; no other member has confirmed yet that it transmits"
	}
	if c.preceded {
		text += "; another's tc program runs first, and must let the VIPs' traffic go on"
	}
	return text
}

// ensure attaches, upgrades and repairs as needed. It detaches nothing, so that a failure leaves every
// interface served, and an old one outlasts its routes: that is for keepOnly.
func (a *attacher) ensure(cfg config.Config, sites host.Sites) error {
	if err := a.addLinks(sites.Links(cfg.VIPs)); err != nil {
		return err
	}
	if cfg.Attach != a.asked {
		a.asked, a.modes = cfg.Attach, map[table.Ifindex]loader.Mode{}
	}

	var errs, hazards []error
	for _, device := range devicesOf(cfg, sites) {
		facts, err := attachmode.Examine(device.Index)
		errs = append(errs, a.attach(device, adviceFrom(facts, err)))
		if mode, attached := a.modes[device.Index]; attached {
			for _, hazard := range facts.Hazards(mode) {
				hazards = append(hazards, fmt.Errorf("%q is attached in %s mode, and %s: %s", device.Name, mode, hazard.Cause, hazard.Remedy))
			}
		}
	}
	a.problems.set("attach mode", errors.Join(hazards...))
	return errors.Join(errs...)
}

// adviceFrom neither starts nor ends native XDP on an interface that could not be examined.
func adviceFrom(facts attachmode.Facts, err error) attachmode.Advice {
	if err != nil {
		return attachmode.Advice{Native: attachmode.Avoid, Reason: err.Error()}
	}
	return facts.Advise()
}

func devicesOf(cfg config.Config, sites host.Sites) (devices []host.Interface) {
	for _, vip := range cfg.VIPs {
		site, ok := sites[vip.Address]
		if ok && !slices.ContainsFunc(devices, func(d host.Interface) bool { return d.Index == site.Link.Index }) {
			devices = append(devices, site.Interface)
		}
	}
	return devices
}

// addLinks puts the interfaces in the table, where a program looks its own up.
func (a *attacher) addLinks(links []table.Link) error {
	all := slices.Clone(links)
	for _, old := range a.committed.Links {
		if !slices.ContainsFunc(links, func(link table.Link) bool { return link.Index == old.Index }) {
			all = append(all, old)
		}
	}
	if len(all) > config.MaxVIPs {
		return a.keepOnly(links)
	}
	return a.commitLinks(all)
}

// keepOnly takes the dataplane off every other interface.
func (a *attacher) keepOnly(links []table.Link) error {
	if slices.Equal(links, a.committed.Links) {
		return nil
	}
	var keep []table.Ifindex
	for _, link := range links {
		keep = append(keep, link.Index)
	}
	if err := a.dataplane.DetachExcept(keep); err != nil {
		return fmt.Errorf("detach from an interface without a VIP: %w", err)
	}
	maps.DeleteFunc(a.modes, func(index table.Ifindex, _ loader.Mode) bool { return !slices.Contains(keep, index) })
	maps.DeleteFunc(a.choices, func(index table.Ifindex, _ *choice) bool { return !slices.Contains(keep, index) })
	return a.commitLinks(links)
}

func (a *attacher) commitLinks(links []table.Link) error {
	next := a.committed
	next.Links = links
	_, err := a.commit(next)
	return err
}

func (a *attacher) attach(device host.Interface, advice attachmode.Advice) error {
	if current, attached := a.modes[device.Index]; attached {
		// Calico usually comes after the static pod has started, and an MTU can grow at any time.
		if a.asked == config.AttachAuto && current == loader.Native && advice.Native == attachmode.Leave {
			return a.choose(device, loader.TC, choice{reason: advice.Reason})
		}
		changed, err := a.dataplane.Attach(device.Index, current)
		if changed {
			a.journal.repaired(fmt.Sprintf("the programs on %q", device.Name))
		}
		if err == nil {
			a.choices[device.Index].preceded = a.dataplane.Preceded(device.Index)
			return nil
		}
		delete(a.modes, device.Index)
	}

	mode, why := prefer(a.asked, advice, a.dataplane.PinnedMode(device.Index), a.choices[device.Index])
	if why.trial == nil {
		return a.choose(device, mode, why)
	}
	// The way back to tc is loaded now. Later the verifier would hold up the loop, perhaps for longer than the lease.
	a.dataplane.PrepareAttach([]loader.Intent{{Interface: device.Index, Mode: loader.TC}})()
	if err := a.choose(device, mode, why); err != nil {
		return a.choose(device, loader.TC, choice{reason: err.Error()})
	}
	return nil
}

// prefer returns the mode to try first on an interface. It is given the mode that runs there, if any,
// and this agent's last choice for it, if any.
func prefer(asked config.Attach, advice attachmode.Advice, running loader.Mode, last *choice) (loader.Mode, choice) {
	switch {
	case asked != config.AttachAuto:
		return loader.Mode(asked), choice{reason: "the config asks for it"}
	case last != nil && last.nativeIsMute:
		return loader.TC, *last
	case advice.Native == attachmode.Avoid && running == loader.Native:
		// Leaving would cost the very reset that is to be avoided, and in a rolling upgrade on every node.
		return loader.Native, choice{reason: "it was running, and stays until the next boot because " + advice.Reason, trial: new(trial)}
	case advice.Native != attachmode.Use:
		return loader.TC, choice{reason: advice.Reason}
	case last == nil && running == loader.TC:
		// Native XDP may have failed its trial here, and another would be another outage.
		return loader.TC, choice{reason: "the previous agent used it, and a restart keeps it"}
	default:
		return loader.Native, choice{reason: advice.Reason, trial: new(trial)}
	}
}

// prepare returns the slow part of ensure for a config, which may run beside the loop.
func (a *attacher) prepare(cfg config.Config, sites host.Sites) func() {
	var intents []loader.Intent
	for _, device := range devicesOf(cfg, sites) {
		if _, attached := a.modes[device.Index]; !attached || cfg.Attach != a.asked {
			advice := adviceFrom(attachmode.Examine(device.Index))
			mode, why := prefer(cfg.Attach, advice, a.dataplane.PinnedMode(device.Index), a.choices[device.Index])
			intents = append(intents, loader.Intent{Interface: device.Index, Mode: mode})
			if why.trial != nil {
				intents = append(intents, loader.Intent{Interface: device.Index, Mode: loader.TC})
			}
		}
	}
	return a.dataplane.PrepareAttach(intents)
}

func (a *attacher) choose(device host.Interface, mode loader.Mode, why choice) error {
	if _, err := a.dataplane.Attach(device.Index, mode); err != nil {
		return fmt.Errorf("attach to %q in %s mode: %w", device.Name, mode, err)
	}
	a.modes[device.Index], a.choices[device.Index] = mode, &why
	a.journal.record(admin.Event{Change: fmt.Sprintf("attached to %q in %s mode", device.Name, mode), Cause: why.String()})
	return nil
}

// tryNative takes the trials of native XDP one step on, and gives it up where it does not transmit.
// The reports include this node's own.
func (a *attacher) tryNative(sites host.Sites, reports []plan.Report) error {
	var errs []error
	for index, chosen := range a.choices {
		if chosen.trial == nil || a.modes[index] != loader.Native {
			continue
		}
		device, said := gatherTestimony(index, sites, reports, a.dataplane.Instance())
		if said == noTestimony {
			continue
		}
		counters, err := a.dataplane.Counters()
		if err != nil {
			return err
		}
		switch chosen.trial.weigh(said, counters.Reasons[loader.ReasonEchoAnswered]) {
		case heard:
			chosen.reason += "; other members hear what it transmits"
			chosen.trial = nil
		case unheard:
			errs = append(errs, a.choose(device, loader.TC, choice{reason: "under native XDP no other member heard what it transmitted", nativeIsMute: true}))
		case noTestimony:
		}
	}
	return errors.Join(errs...)
}

// describe says how the dataplane runs on an interface, if it does.
func (a *attacher) describe(index table.Ifindex) admin.Attachment {
	mode, attached := a.modes[index]
	if !attached {
		return admin.Attachment{}
	}
	return admin.Attachment{Mode: mode, Reason: printable.Line(a.choices[index].String(), maxWarningSize)}
}
