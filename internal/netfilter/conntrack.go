package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// ConntrackRemedy says what the dataplane needs to find a translated connection.
const ConntrackRemedy = "use Linux 5.18 or later with BTF and the module nf_conntrack, and restart the agent"

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const (
	conntrackGet      = 1
	conntrackGetStats = 5
	statusMask        = 26

	statusSeenReply = 1 << 1
	statusDNAT      = 1 << 5
)

func conntrackRequest(operation, flags int) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: unix.NFNETLINK_V0})
	return request
}

// LoadConntrack has the kernel load conntrack's module, if it has one. That turns no tracking on. A
// static pod starts before kube-proxy does, and a program can call only the modules that precede it.
func LoadConntrack() {
	_, _ = conntrackRequest(conntrackGetStats, unix.NLM_F_ACK).Execute(unix.NETLINK_NETFILTER, 0)
}

// A Translation is a TCP connection to a VIP that netfilter has turned to another port or address.
type Translation struct {
	Client, Service netip.AddrPort
	// Backend has the socket, and knows the client as ClientAsSeen.
	Backend, ClientAsSeen netip.AddrPort
	// Open is false during the handshake, and once either end has closed.
	Open bool
}

// ErrNoConntrack means that conntrack's entries can't be listed, if there are any.
var ErrNoConntrack = errors.New("the kernel lacks the module nf_conntrack_netlink")

// A Conntrack lists the kernel's entries. It keeps its socket, because closing one waits for any change
// of rules that is under way. The zero value is ready, and it is not safe for concurrent use.
type Conntrack struct {
	socket *nl.NetlinkSocket
	// refusedAt spares the kernel a search for the module at every call.
	refusedAt time.Time
}

// Close releases the socket.
func (c *Conntrack) Close() {
	if c.socket != nil {
		c.socket.Close()
		c.socket = nil
	}
}

// VisitTranslations calls visit for each that its backend has answered.
func (c *Conntrack) VisitTranslations(vips []netip.Addr, visit func(Translation)) error {
	if time.Since(c.refusedAt) < retryInterval {
		return ErrNoConntrack
	}
	err := c.dump(vips, visit)
	if err == nil || errors.Is(err, nl.ErrDumpInterrupted) {
		return nil
	}
	c.Close() // Some of the answer may be unread.
	if isUnsupported(err) {
		c.refusedAt = time.Now()
		return ErrNoConntrack
	}
	return fmt.Errorf("list conntrack's entries: %w", err)
}

func (c *Conntrack) dump(vips []netip.Addr, visit func(Translation)) (err error) {
	if c.socket == nil {
		if c.socket, err = nl.Subscribe(unix.NETLINK_NETFILTER); err != nil {
			return err
		}
	}
	status := binary.BigEndian.AppendUint32(nil, statusDNAT|statusSeenReply)
	request := conntrackRequest(conntrackGet, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(nl.CTA_STATUS, status))
	request.AddData(nl.NewRtAttr(statusMask, status))
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: c.socket}}

	return request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		// A kernel from before the filter by status sends the untranslated ones too.
		if t, protocol := parseEntry(message); protocol == unix.IPPROTO_TCP && t.Backend != t.Service && slices.Contains(vips, t.Service.Addr()) {
			visit(t)
		}
		return true
	})
}

// parseEntry returns a protocol of zero for a message that it can't read.
func parseEntry(message []byte) (t Translation, protocol uint8) {
	if len(message) < nl.SizeofNfgenmsg {
		return t, 0
	}
	entry, err := netlink.NewAttributeDecoder(message[nl.SizeofNfgenmsg:])
	if err != nil {
		return t, 0
	}
	entry.ByteOrder = binary.BigEndian

	for entry.Next() {
		switch entry.Type() {
		case nl.CTA_TUPLE_ORIG:
			t.Client, t.Service, protocol = parseTuple(entry)
		case nl.CTA_TUPLE_REPLY:
			t.Backend, t.ClientAsSeen, _ = parseTuple(entry)
		case nl.CTA_PROTOINFO:
			visitLeaves(entry, func(kind uint16, field *netlink.AttributeDecoder) {
				if kind == nl.CTA_PROTOINFO_TCP && field.Type() == nl.CTA_PROTOINFO_TCP_STATE {
					t.Open = field.Uint8() == nl.TCP_CONNTRACK_ESTABLISHED
				}
			})
		}
	}
	if entry.Err() != nil {
		return t, 0
	}
	return t, protocol
}

func parseTuple(tuple *netlink.AttributeDecoder) (source, destination netip.AddrPort, protocol uint8) {
	var from, to netip.Addr
	var fromPort, toPort uint16
	visitLeaves(tuple, func(part uint16, field *netlink.AttributeDecoder) {
		switch kind := field.Type(); {
		case part == nl.CTA_TUPLE_IP && (kind == nl.CTA_IP_V4_SRC || kind == nl.CTA_IP_V6_SRC):
			from, _ = netip.AddrFromSlice(field.Bytes())
		case part == nl.CTA_TUPLE_IP && (kind == nl.CTA_IP_V4_DST || kind == nl.CTA_IP_V6_DST):
			to, _ = netip.AddrFromSlice(field.Bytes())
		case part == nl.CTA_TUPLE_PROTO && kind == nl.CTA_PROTO_NUM:
			protocol = field.Uint8()
		case part == nl.CTA_TUPLE_PROTO && kind == nl.CTA_PROTO_SRC_PORT:
			fromPort = field.Uint16()
		case part == nl.CTA_TUPLE_PROTO && kind == nl.CTA_PROTO_DST_PORT:
			toPort = field.Uint16()
		}
	})
	return netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort), protocol
}

// visitLeaves visits the attributes two levels below the present one, with the type of each one's parent.
func visitLeaves(outer *netlink.AttributeDecoder, visit func(parent uint16, field *netlink.AttributeDecoder)) {
	outer.Nested(func(parent *netlink.AttributeDecoder) error {
		for parent.Next() {
			if parent.TypeFlags()&netlink.Nested == 0 {
				continue
			}
			parent.Nested(func(field *netlink.AttributeDecoder) error {
				for field.Next() {
					visit(parent.Type(), field)
				}
				return nil
			})
		}
		return nil
	})
}

// isUnsupported recognises how a kernel refuses netfilter's netlink, or one of its subsystems.
func isUnsupported(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)
}
