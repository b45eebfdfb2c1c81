package loader

import (
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// cgroupHooks are the programs that steer a node's own clients.
type cgroupHooks struct {
	hooks   []hook
	running []attachedProgram
}

type cgroupProgram struct {
	name   string
	attach ebpf.AttachType
}

// connectPrograms lists getpeername first, so that no steered socket is ever without it.
var connectPrograms = []cgroupProgram{
	{bpfProgXdplbPeer4, ebpf.AttachCgroupInet4GetPeername},
	{bpfProgXdplbPeer6, ebpf.AttachCgroupInet6GetPeername},
	{bpfProgXdplbConnect4, ebpf.AttachCGroupInet4Connect},
	{bpfProgXdplbConnect6, ebpf.AttachCGroupInet6Connect},
}

// datagramPrograms list recvmsg first, likewise.
var datagramPrograms = []cgroupProgram{
	{bpfProgXdplbReceive4, ebpf.AttachCGroupUDP4Recvmsg},
	{bpfProgXdplbReceive6, ebpf.AttachCGroupUDP6Recvmsg},
	{bpfProgXdplbSend4, ebpf.AttachCGroupUDP4Sendmsg},
	{bpfProgXdplbSend6, ebpf.AttachCGroupUDP6Sendmsg},
}

// AttachConnectHook steers the connections that processes in a cgroup make to the VIPs. It
// upgrades, repairs and reports as Attach does. The cgroup must be the same in every call.
func (at *attacher) AttachConnectHook(cgroup string) (changed bool, err error) {
	return at.attachToCgroup(cgroup, &at.connectHooks, connectPrograms)
}

// AttachDatagramHook is AttachConnectHook for the datagrams that are sent to UDP services, and their replies. It is
// apart because it runs for every datagram of the cgroup's.
func (at *attacher) AttachDatagramHook(cgroup string) (changed bool, err error) {
	return at.attachToCgroup(cgroup, &at.datagramHooks, datagramPrograms)
}

func (at *attacher) attachToCgroup(cgroup string, c *cgroupHooks, programs []cgroupProgram) (changed bool, err error) {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	if c.hooks == nil {
		for _, p := range programs {
			c.hooks = append(c.hooks, at.newLinkHook(p.name, func(program *ebpf.Program) (link.Link, error) {
				return link.AttachCgroup(link.CgroupOptions{Path: cgroup, Attach: p.attach, Program: program})
			}))
		}
	}
	if c.running != nil && intact(c.running) {
		return false, repinAll(c.running)
	}

	steps := make([]change, len(programs))
	defer closePrograms(steps)
	for i, p := range programs {
		steps[i].hook = c.hooks[i]
		if steps[i].program, err = at.loadProgram(variant{name: p.name}); err != nil {
			return false, err
		}
	}
	running, err := at.install(steps)
	if err != nil {
		return false, fmt.Errorf("attach to cgroup %s: %w", cgroup, err)
	}
	c.running = running
	return true, nil
}

// SteeringMap returns the descriptor of the socket storage that marks every socket that the connect
// hook redirected, for use with sock_diag. It is valid until Close.
func (d *Dataplane) SteeringMap() int { return d.maps.Steerings.FD() }

func (c *cgroupHooks) close() {
	for _, h := range c.hooks {
		h.close()
	}
}
