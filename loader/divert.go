package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// SteeredPriority is the priority that the dataplane gives a SYN which it means for a listener on
// another port or address. A netfilter rule can tell by it that the walk has ended at this node.
const SteeredPriority = uint32(bpfPriorityPRIORITY_STEERED)

// A Diverter gives new connections to a listener of this process, whatever else listens for them.
// It acts in the calling thread's network namespace, after netfilter, and ends with the process.
type Diverter struct {
	objects divertObjects
	link    link.Link
}

// NewDiverter returns one that diverts nothing yet, and never a SYN that the dataplane has kept for a
// backend at the VIP and port.
func (d *Dataplane) NewDiverter() (*Diverter, error) {
	namespace, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()

	diverter := new(Diverter)
	options := &ebpf.CollectionOptions{MapReplacements: map[string]*ebpf.Map{divertMapWalkedSyns: d.maps.WalkedSyns}}
	if err := loadDivertObjects(&diverter.objects, options); err != nil {
		return nil, explainLoad("load program "+divertProgXdplbDivert, err)
	}
	if diverter.link, err = link.AttachNetNs(int(namespace.Fd()), diverter.objects.XdplbDivert); err != nil {
		return nil, errors.Join(fmt.Errorf("attach to the search for listeners: %w", err), diverter.objects.Close())
	}
	return diverter, nil
}

// Divert gives a service's new connections to a plain TCP listener of its family.
func (d *Diverter) Divert(service netip.AddrPort, listener syscall.Conn) error {
	raw, err := listener.SyscallConn()
	if err != nil {
		return err
	}
	key := encodeEndpoint(service)
	controlErr := raw.Control(func(socket uintptr) { err = d.objects.Diversions.Put(&key, uint64(socket)) })
	return errors.Join(controlErr, err)
}

// Restore undoes Divert.
func (d *Diverter) Restore(service netip.AddrPort) error {
	key := encodeEndpoint(service)
	if err := d.objects.Diversions.Delete(&key); !errors.Is(err, ebpf.ErrKeyNotExist) {
		return err
	}
	return nil
}

// Close ends all diversions.
func (d *Diverter) Close() error { return errors.Join(d.link.Close(), d.objects.Close()) }
