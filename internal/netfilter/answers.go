package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader"
)

// A TestID tells the SYN of one self-test from those of the last few seconds.
type TestID uint16

// testTag is the upper half of the number that the answer to a self-test acknowledges.
const testTag = 0x786c

// Acknowledgement returns the number that follows the SYN's own.
func (id TestID) Acknowledgement() uint32 { return testTag<<16 | uint32(id) }

// Payload returns that of a self-test's datagram, which has the same number at the same place as an answer.
func (id TestID) Payload() []byte { return binary.BigEndian.AppendUint32(nil, id.Acknowledgement()) }

// An Exit is where a packet was about to leave this node.
type Exit struct {
	Interface string
	// NextHop is a gateway, or the destination itself.
	NextHop netip.Addr
}

// testedChain comes after every other rule, so an answer that gets here would have left the node.
var testedChain = filterChain("tested", nftables.ChainHookPostrouting, *nftables.ChainPriorityLast-1)

// receivedChain likewise: a datagram that gets here would have reached its socket.
var receivedChain = filterChain("received", nftables.ChainHookInput, *nftables.ChainPriorityLast-1)

// An element of an answerSet has these parts, and then the next hop.
const (
	acknowledgementSize = 4
	interfaceNameSize   = unix.IFNAMSIZ
)

// answerSet holds the recent answers of one family. Its types are those that `nft -f` can read back from a listing.
func (f *family) answerSet() *nftables.Set {
	name, address := "answers4", nftables.TypeIPAddr
	if f == ipv6 {
		name, address = "answers6", nftables.TypeIP6Addr
	}
	return &nftables.Set{
		Table: filterTable, Name: name, ID: uint32(f.table.Family),
		KeyType: nftables.MustConcatSetType(nftables.TypeMark, nftables.TypeIFName, address),
		Dynamic: true, HasTimeout: true, Timeout: 2 * time.Second, Size: 1 << 14,
	}
}

// testedRules keep the answer to a self-test from the machine whose address it borrowed, and note its way out.
func testedRules() []rule {
	return []rule{ipv4.answerRule(), ipv6.answerRule()}
}

// receivedRules keep a self-test's datagram from the backend, and note that it came so far.
func receivedRules() []rule {
	return []rule{ipv4.datagramRule(), ipv6.datagramRule()}
}

// The registers in which an element's parts are put together.
const markRegister, interfaceRegister, addressRegister = unix.NFT_REG32_00, unix.NFT_REG32_01, unix.NFT_REG32_05

func (f *family) answerRule() rule {
	const flagsOffset, synAndAck = 13, 0x12
	nextHop := expr.RtNexthop4
	if f == ipv6 {
		nextHop = expr.RtNexthop6
	}
	isAnswer := slices.Concat(protocolIs(unix.IPPROTO_TCP), portIs(loader.SelfTestPort), expressions{
		load(expr.PayloadBaseTransportHeader, flagsOffset, 1), equals([]byte{synAndAck}),
	})
	return newRule("answers to self-tests stay on this node", isAnswer,
		f.noteTest(expr.MetaKeyOIFNAME, &expr.Rt{Key: nextHop, Register: addressRegister}), countAndDrop())
}

func (f *family) datagramRule() rule {
	isTest := slices.Concat(protocolIs(unix.IPPROTO_UDP), sourcePortIs(loader.SelfTestPort))
	source := &expr.Payload{DestRegister: addressRegister, Base: expr.PayloadBaseNetworkHeader, Offset: f.source, Len: f.destination - f.source}
	return newRule("datagrams of self-tests reach no backend", isTest, f.noteTest(expr.MetaKeyIIFNAME, source), countAndDrop())
}

// noteTest goes on only for a packet that bears a TestID, and adds that to the family's set.
func (f *family) noteTest(device expr.MetaKey, address expr.Any) expressions {
	const acknowledgementOffset = 8
	acknowledgement, set := load(expr.PayloadBaseTransportHeader, acknowledgementOffset, acknowledgementSize), f.answerSet()
	return expressions{
		acknowledgement, &expr.Cmp{Op: expr.CmpOpGte, Register: register, Data: binary.BigEndian.AppendUint32(nil, TestID(0).Acknowledgement())},
		acknowledgement, &expr.Cmp{Op: expr.CmpOpLte, Register: register, Data: binary.BigEndian.AppendUint32(nil, TestID(0xffff).Acknowledgement())},
		meta(expr.MetaKeyNFPROTO), equals([]byte{byte(f.table.Family)}),
		acknowledgement, &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: register},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: markRegister},
		&expr.Meta{Key: device, Register: interfaceRegister},
		address,
		&expr.Dynset{Operation: unix.NFT_DYNSET_OP_ADD, SrcRegKey: markRegister, SetName: set.Name, SetID: set.ID},
	}
}

// Answers reads what the table has noted of self-tests. The zero value is ready for use by one goroutine.
type Answers struct {
	conn *connection // nil after an error, which may leave messages unread
}

// Ready reports an error unless the table was in place when last read, or is now.
func (a *Answers) Ready() error {
	if a.conn != nil {
		return nil
	}
	return a.Verify()
}

// Verify reports an error unless the table notes answers now. Without it, a missing answer means nothing.
func (a *Answers) Verify() error {
	if a.conn == nil {
		conn, err := connect()
		if err != nil {
			return err
		}
		a.conn = conn
	}
	if !a.conn.isIntact([]chain{{testedChain, testedRules()}, {receivedChain, receivedRules()}}) {
		a.Close()
		return errors.New("xdplb's nftables table is not in place")
	}
	return nil
}

// Read returns the answers of the last two seconds.
func (a *Answers) Read() (map[TestID]Exit, error) {
	if err := a.Ready(); err != nil {
		return nil, err
	}
	var elements []nftables.SetElement
	for _, f := range []*family{ipv4, ipv6} {
		more, err := a.conn.GetSetElements(f.answerSet())
		if err != nil {
			a.Close()
			return nil, fmt.Errorf("read the answers to self-tests: %w", err)
		}
		elements = append(elements, more...)
	}
	exits := make(map[TestID]Exit, len(elements))
	for _, element := range elements {
		if len(element.Key) < acknowledgementSize+interfaceNameSize {
			continue
		}
		way := element.Key[acknowledgementSize:]
		nextHop, _ := netip.AddrFromSlice(way[interfaceNameSize:])
		exits[TestID(binary.BigEndian.Uint32(element.Key))] = Exit{unix.ByteSliceToString(way[:interfaceNameSize]), nextHop}
	}
	return exits, nil
}

// Close releases the connection. A later call makes another.
func (a *Answers) Close() {
	if a.conn != nil {
		a.conn.close()
		a.conn = nil
	}
}
