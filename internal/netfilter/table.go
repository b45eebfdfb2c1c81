package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A connection to nftables lasts, because closing one can wait for the kernel's other work on rules.
type connection struct {
	*nftables.Conn
	socket *netlink.Conn
}

// connect fails on a kernel without nftables.
func connect() (_ *connection, err error) {
	// The kernel repeats every rule of a batch in its answer.
	const bufferSize = 2 << 20
	c := new(connection)
	c.Conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		return errors.Join(socket.SetReadBuffer(bufferSize), socket.SetWriteBuffer(bufferSize))
	}))
	if err != nil {
		return nil, err
	}
	if _, err := c.ListTables(); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *connection) close() { _ = c.CloseLasting() }

// write replaces the tables in one transaction. One that gets no chain is removed.
func (c *connection) write(chains []chain) error {
	for _, table := range ownTables {
		c.AddTable(table) // Or there might be none to delete.
		c.DelTable(table)
		if slices.ContainsFunc(chains, func(wanted chain) bool { return wanted.Table == table }) {
			c.AddTable(table)
		}
	}
	if len(chains) > 0 {
		if err := errors.Join(c.AddSet(ipv4.answerSet(), nil), c.AddSet(ipv6.answerSet(), nil)); err != nil {
			return err
		}
	}
	for _, wanted := range chains {
		c.AddChain(wanted.Chain)
		for _, r := range wanted.rules {
			comment := userdata.AppendString(nil, userdata.TypeComment, r.comment)
			c.AddRule(&nftables.Rule{Table: wanted.Table, Chain: wanted.Chain, Exprs: r.expressions, UserData: comment})
		}
	}

	// The library awaits an answer to each message, and the kernel gives only one if it refuses the batch as a whole.
	const patience = 10 * time.Second
	if err := c.socket.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	return errors.Join(c.Flush(), c.socket.SetReadDeadline(time.Time{}))
}

// isIntact notices what other software does to a table that is not its own: it flushes or deletes it.
func (c *connection) isIntact(chains []chain) bool {
	for _, wanted := range chains {
		if rules, err := c.GetRules(wanted.Table, wanted.Chain); err != nil || len(rules) != len(wanted.rules) {
			return false
		}
	}
	return true
}

// generation returns a number that rises with every change to the host's rules, or zero if it is unknown.
func (c *connection) generation() uint32 {
	const headerSize = 4 // struct nfgenmsg
	answers, err := c.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request},
		Data:   make([]byte, headerSize),
	})
	if err != nil || len(answers) != 1 || len(answers[0].Data) < headerSize {
		return 0
	}
	attributes, _ := netlink.UnmarshalAttributes(answers[0].Data[headerSize:]) // Malformed ones name no generation.
	for _, attribute := range attributes {
		if attribute.Type == unix.NFTA_GEN_ID && len(attribute.Data) == 4 {
			return binary.BigEndian.Uint32(attribute.Data)
		}
	}
	return 0
}

// Remove deletes xdplb's tables. It is no error if there are none, or if the kernel has no nftables.
func Remove() error {
	conn, err := connect()
	if isUnsupported(err) {
		return nil
	}
	if err == nil {
		defer conn.close()
		err = conn.write(nil)
	}
	if err != nil {
		return fmt.Errorf("remove the nftables tables named %s: %w", tableName, err)
	}
	return nil
}
