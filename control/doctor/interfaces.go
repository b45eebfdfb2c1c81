package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/internal/attachmode"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

func (e *exam) locate() (findings []Finding) {
	if len(e.config.VIPs) == 0 || e.isClient() {
		return nil
	}
	var err error
	if e.network, err = host.ReadNetwork(); err != nil {
		return []Finding{topic{check: Interface}.unchecked(err)}
	}

	// The agent may have been told its interface by a flag that this command was not given.
	cfg := e.config
	cfg.VIPs = slices.Clone(cfg.VIPs)
	for i, vip := range cfg.VIPs {
		cfg.VIPs[i].Interface = cmp.Or(vip.Interface, e.running(vip.Address).Interface)
	}
	var problems []error
	e.sites, problems = e.network.Locate(cfg, table.Table{})
	for _, err := range problems {
		findings = append(findings, topic{check: Interface}.problem("%v", err).remedy("compare the VIP and `interface` with `ip -brief address`"))
	}
	for _, device := range e.interfaces() {
		findings = append(findings, e.checkInterface(device)...)
	}
	return findings
}

// interfaces returns each one that has a VIP, once.
func (e *exam) interfaces() (devices []host.Interface) {
	for _, vip := range e.config.VIPs {
		site, found := e.sites[vip.Address]
		if found && !slices.ContainsFunc(devices, func(d host.Interface) bool { return d.Index == site.Interface.Index }) {
			devices = append(devices, site.Interface)
		}
	}
	return devices
}

func (e *exam) checkInterface(device host.Interface) []Finding {
	about := topic{Interface, device.Name}
	facts, err := attachmode.Examine(device.Index)
	if err != nil {
		return []Finding{about.unchecked(err)}
	}
	seen := interfaceState{device: device, driver: device.Driver(), facts: facts, asked: e.config.Attach, running: e.attachment(device)}

	findings := []Finding{seen.judge(about)}
	if e.status.Agent {
		return findings // Its warnings have the hazards.
	}
	for _, hazard := range facts.Hazards(seen.mode()) {
		findings = append(findings, about.warning("%s", hazard.Cause).remedy(hazard.Remedy))
	}
	return findings
}

// attachment returns how the dataplane runs on the interface, if it does. Only an agent can say why.
func (e *exam) attachment(device host.Interface) admin.Attachment {
	for _, vip := range e.status.VIPs {
		for _, member := range vip.Members {
			if member.Self && vip.Interface == device.Name {
				return admin.Attachment{Mode: loader.Mode(member.Attach), Reason: vip.Attachment.Reason}
			}
		}
	}
	return admin.Attachment{}
}

// An interfaceState is what the doctor has learnt of one interface.
type interfaceState struct {
	device  host.Interface
	driver  string
	facts   attachmode.Facts
	asked   config.Attach
	running admin.Attachment
}

// mode returns the one that runs, or else the one that a new agent would try.
func (s interfaceState) mode() loader.Mode {
	switch {
	case s.running.Mode != "":
		return s.running.Mode
	case s.asked != config.AttachAuto:
		return loader.Mode(s.asked)
	case s.facts.Advise().Native == attachmode.Use:
		return loader.Native
	default:
		return loader.TC
	}
}

func (s interfaceState) judge(about topic) Finding {
	summary := fmt.Sprintf("driver %s, MTU %d", cmp.Or(s.driver, "unknown"), s.facts.MTU)
	advice := s.facts.Advise()
	wantsNative := s.asked == config.AttachNative

	switch {
	case !s.device.Carrier:
		return about.problem("%s, no carrier", summary).remedy("bring the link up with `ip link`, and check its cable or virtual switch")
	case s.running.Mode != "":
		return about.ok("%s, attached in %s mode: %s", summary, s.running.Mode, cmp.Or(s.running.Reason, "an earlier agent left it so"))
	case s.asked == config.AttachAuto:
		return about.ok("%s, for which `attach: auto` takes %s mode: %s", summary, s.mode(), advice.Reason)
	case wantsNative && !s.device.Physical() && s.driver != "veth" && s.driver != "tun":
		return about.problem("%s, which has no native XDP", summary).remedy("set `attach` to auto or tc")
	case wantsNative && s.facts.ExceedsNativeMTU():
		return about.warning("%s, at which many drivers refuse native XDP", summary).remedy("set `attach` to auto, which falls back to tc")
	case wantsNative && advice.Native == attachmode.Avoid:
		return about.warning("%s, and %s", summary, advice.Reason).remedy("set `attach` to auto or tc, unless the node can bear a pause of its network")
	default:
		return about.ok("%s", summary)
	}
}

func (e *exam) checkPrograms(context.Context) (findings []Finding) {
	if !e.privileged {
		return nil
	}
	for _, device := range e.interfaces() {
		about := topic{Programs, device.Name}
		programs, err := loader.ForeignPrograms(device.Index)
		for _, program := range programs {
			findings = append(findings, e.judgeProgram(about, program))
		}
		if err != nil {
			findings = append(findings, about.unchecked(err))
		} else if len(programs) == 0 {
			findings = append(findings, about.ok("no foreign XDP or tc program"))
		}
	}
	return findings
}

func (e *exam) judgeProgram(about topic, program loader.ForeignProgram) Finding {
	name := fmt.Sprintf("program %q (id %d)", program.Name, program.ID)
	if program.ID == 0 && !program.XDP {
		name = fmt.Sprintf("filter of kind %q", program.Name)
	}
	switch {
	case program.XDP && (e.config.Attach == config.AttachNative || e.config.Attach == config.AttachGeneric):
		return about.problem("the XDP %s has the hook that `attach: %s` needs", name, e.config.Attach).
			remedy("set `attach` to auto or tc, which runs beside it")
	case program.XDP:
		return about.warning("the XDP %s sees packets first, and xdplb can run only in tc mode", name).
			remedy("make sure that it passes the VIP's traffic, ARP and UDP port 7461; `bpftool net` lists it")
	case program.Ahead:
		return about.warning("the tc %s runs ahead of xdplb's", name).
			remedy("make sure that it hands packets on to later programs (TC_ACT_UNSPEC), or attach it behind xdplb's")
	default:
		return about.ok("the tc %s gets all that xdplb passes on", name)
	}
}
