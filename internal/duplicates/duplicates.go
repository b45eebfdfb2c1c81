// Package duplicates finds another member on a segment that has this node's address or MAC.
//
// Two such members can't reach each other by address, so they ask by broadcast, and from no address: a
// kernel drops a packet that comes from one of its own. Only an answer counts. It must repeat the asker's
// token and be signed with the cluster's key, so that neither a replay nor a neighbour can keep a member from starting.
package duplicates

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/loader/table"
)

// memory is how long an answer stands. It spans several questions, since any one may be lost.
const memory = 5 * time.Second

// A message is the body of a question or an answer. It describes its sender's interface, and its signature follows.
type message struct {
	Token      uint64 // the asker's
	MAC        table.MAC
	IPv4, IPv6 [16]byte // zero if it has none
}

func describe(link table.Link, token uint64) message {
	return message{Token: token, MAC: link.MAC, IPv4: link.IPv4.As16(), IPv6: link.IPv6.As16()}
}

// clash says what the sender shares with an interface, or returns nil.
func (m message) clash(link table.Link) error {
	const remedy = "give each its own; machines cloned from one image often share it"
	for _, own := range []netip.Addr{link.IPv4, link.IPv6} {
		if own.IsValid() && (own.As16() == m.IPv4 || own.As16() == m.IPv6) {
			return fmt.Errorf("another member, at %s, has this node's address %s: %s", m.MAC, own, remedy)
		}
	}
	if m.MAC == link.MAC {
		return fmt.Errorf("another member, at %s, has this node's MAC %s: %s", m.address(), link.MAC, remedy)
	}
	return nil
}

func (m message) address() netip.Addr {
	if m.IPv4 != [16]byte{} {
		return netip.AddrFrom16(m.IPv4).Unmap()
	}
	return netip.AddrFrom16(m.IPv6)
}

// A Detector asks and answers for one node. It is safe for concurrent use.
type Detector struct {
	send  func(link table.Link, from netip.Addr, datagram []byte) error
	token uint64

	mutex    sync.Mutex
	links    []table.Link
	keys     [][]byte // the first signs
	answer   message  // the latest that told of a clash
	answered time.Time
}

// NewDetector returns one that broadcasts with send.
func NewDetector(send func(link table.Link, from netip.Addr, datagram []byte) error) *Detector {
	return &Detector{send: send, token: rand.Uint64()}
}

// Ask asks on each interface whether another member is like it. From now on it answers for these.
func (d *Detector) Ask(links []table.Link, keys [][]byte) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.links, d.keys = links, keys
	for _, link := range links {
		d.broadcast(link, Source(link), frame.DuplicateQuestion, d.token)
	}
}

// Source returns the unspecified address of the family in which an interface asks, and is answered.
func Source(link table.Link) netip.Addr {
	if link.IPv4.IsValid() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

func (d *Detector) broadcast(link table.Link, from netip.Addr, kind frame.Kind, token uint64) {
	datagram, _ := binary.Append(kind.Header(), binary.BigEndian, describe(link, token)) // A message has a fixed size.
	// Without carrier it fails, and another follows.
	_ = d.send(link, from, append(datagram, signature(d.keys[0], datagram)...))
}

func signature(key, signed []byte) []byte {
	hash := hmac.New(sha256.New, key)
	hash.Write(signed)
	return hash.Sum(nil)
}

func (d *Detector) isSigned(datagram []byte) bool {
	size := max(0, len(datagram)-sha256.Size)
	return slices.ContainsFunc(d.keys, func(key []byte) bool { return hmac.Equal(datagram[size:], signature(key, datagram[:size])) })
}

// Hear takes a datagram from the echo port, and ignores it unless it is a question or an answer.
func (d *Detector) Hear(from netip.Addr, datagram []byte) {
	body, isQuestion := frame.DuplicateQuestion.Body(datagram)
	if !isQuestion {
		var isAnswer bool
		if body, isAnswer = frame.DuplicateAnswer.Body(datagram); !isAnswer {
			return
		}
	}
	var heard message
	if !from.IsUnspecified() || binary.Read(bytes.NewReader(body), binary.BigEndian, &heard) != nil {
		return
	}

	d.mutex.Lock()
	defer d.mutex.Unlock()
	for _, link := range d.links {
		switch own := heard.Token == d.token; {
		case heard.clash(link) == nil, !d.isSigned(datagram):
		case isQuestion && !own: // Its own comes back through a second NIC on the segment.
			d.broadcast(link, from, frame.DuplicateAnswer, heard.Token)
		case !isQuestion && own:
			d.answer, d.answered = heard, time.Now()
		}
	}
}

// Err names the duplicate that has lately answered, with the remedy. It is nil if there is none.
func (d *Detector) Err() error {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if time.Since(d.answered) >= memory {
		return nil
	}
	for _, link := range d.links {
		if err := d.answer.clash(link); err != nil {
			return err
		}
	}
	return nil
}
