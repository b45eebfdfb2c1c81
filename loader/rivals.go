package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// A Rival is another machine that claimed a VIP.
type Rival struct {
	MAC table.MAC `json:"mac"`
	// Yielded means that no agent was present, so the dataplane stopped answering for the VIP.
	Yielded bool `json:"yielded"`
}

// Rivals returns the claims that have not been acknowledged, by VIP.
func (d *Dataplane) Rivals() (map[netip.Addr]Rival, error) {
	readings, err := d.claims.readPending(d.live.Load().vips)
	if err != nil {
		return nil, err
	}
	d.claims.remember(readings)
	return rivalsIn(readings), nil
}

// Acknowledge forgets the claims to a VIP that the last call to Rivals returned, and none that came since.
// A dataplane that had yielded follows its table again, unless it yielded to one of the later claims too.
func (d *Dataplane) Acknowledge(vip netip.Addr) error {
	reading, returned := d.claims.recall(vip)
	if !returned || d.live.Load().vips.index(vip) != int(reading.entry) {
		return nil
	}
	return d.claims.acknowledge(reading)
}

func rivalsIn(readings map[netip.Addr]claimReading) map[netip.Addr]Rival {
	rivals := make(map[netip.Addr]Rival, len(readings))
	for vip, reading := range readings {
		rivals[vip] = Rival{MAC: reading.latest.Mac.decode(), Yielded: reading.yields().isPending()}
	}
	return rivals
}

// A claimLog reads and acknowledges rivals' claims. The programs count them in one map, and the agent
// says in another how far it has read. Neither writes the other's, so no claim can be overwritten.
type claimLog struct {
	maps *bpfMaps

	mutex    sync.Mutex                  // guards returned and the map of acknowledgements
	returned map[netip.Addr]claimReading // by the last call to Rivals
}

// A claimReading is what the maps held about one of the table's VIPs.
type claimReading struct {
	entry  uint32
	latest bpfRival
	counts bpfRivalCounts
	acks   bpfRivalAcks
}

// A tally is the state of one kind of event: a claim, or a claim to which the dataplane yielded.
type tally struct {
	// flag is the only trace of an event that the last release's programs saw, since they do not count.
	flag  uint8
	count uint64
	// pendingFrom is the lowest count that has not been acknowledged.
	pendingFrom uint64
}

func (r claimReading) claims() tally { return tally{r.latest.Seen, r.counts.Claims, r.acks.NextClaim} }
func (r claimReading) yields() tally {
	return tally{r.latest.Yielded, r.counts.Yields, r.acks.NextYield}
}

func (t tally) isPending() bool {
	happened := t.flag != 0 || t.count > 0
	return happened && t.count >= t.pendingFrom
}

// acknowledged returns the pendingFrom that covers what this tally shows, and no more.
func (t tally) acknowledged() uint64 {
	if t.isPending() {
		return t.count + 1
	}
	return t.pendingFrom
}

// pendingFlag returns the flag as the last release means it.
func (t tally) pendingFlag() uint8 {
	if t.isPending() {
		return 1
	}
	return 0
}

// read takes the counts before the MAC, which the programs write first. So the MAC is never older than the counts.
func (l *claimLog) read(entry uint32) (claimReading, error) {
	r := claimReading{entry: entry}
	err := errors.Join(
		accessEntry(unix.BPF_MAP_LOOKUP_ELEM, l.maps.RivalAcks, entry, &r.acks),
		accessEntry(unix.BPF_MAP_LOOKUP_ELEM, l.maps.RivalCounts, entry, &r.counts),
		accessEntry(unix.BPF_MAP_LOOKUP_ELEM, l.maps.Rivals, entry, &r.latest),
	)
	if err != nil {
		return claimReading{}, fmt.Errorf("read rival claims: %w", err)
	}
	return r, nil
}

// readPending returns a reading for each VIP with something to acknowledge.
func (l *claimLog) readPending(vips placement[netip.Addr]) (map[netip.Addr]claimReading, error) {
	readings := map[netip.Addr]claimReading{}
	for entry, vip := range vips {
		if !vip.IsValid() {
			continue
		}
		reading, err := l.read(uint32(entry))
		if err != nil {
			return nil, err
		}
		if reading.claims().isPending() || reading.yields().isPending() {
			readings[vip] = reading
		}
	}
	return readings, nil
}

func (l *claimLog) remember(readings map[netip.Addr]claimReading) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.returned = readings
}

func (l *claimLog) recall(vip netip.Addr) (claimReading, bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	reading, returned := l.returned[vip]
	return reading, returned
}

// acknowledge only moves forwards, so an old reading can't bring a claim back.
func (l *claimLog) acknowledge(reading claimReading) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()

	var acks bpfRivalAcks
	if err := l.maps.RivalAcks.Lookup(reading.entry, &acks); err != nil {
		return fmt.Errorf("acknowledge a rival's claim: %w", err)
	}
	acks.NextClaim = max(acks.NextClaim, reading.claims().acknowledged())
	acks.NextYield = max(acks.NextYield, reading.yields().acknowledged())
	return l.maps.RivalAcks.Put(reading.entry, &acks)
}

// acknowledgeAll forgets every claim that an entry has had so far.
func (l *claimLog) acknowledgeAll(entry uint32) error {
	reading, err := l.read(entry)
	if err != nil {
		return err
	}
	return l.acknowledge(reading)
}

// lowerAcknowledgedFlags prepares for the last release, which takes every raised flag for a pending claim.
// A claim that its write overwrites still shows in the counts, so it reads again until the flags are right.
// That ends, because after the first write a flag can only rise.
func (l *claimLog) lowerAcknowledgedFlags() error {
	for entry := uint32(0); entry < l.maps.Rivals.MaxEntries(); {
		reading, err := l.read(entry)
		if err != nil {
			return err
		}
		wanted := reading.latest
		wanted.Seen, wanted.Yielded = reading.claims().pendingFlag(), reading.yields().pendingFlag()
		if wanted == reading.latest {
			entry++
			continue
		}
		if err := l.maps.Rivals.Put(entry, &wanted); err != nil {
			return fmt.Errorf("write rival claims: %w", err)
		}
	}
	return nil
}
