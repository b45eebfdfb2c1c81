package netfilter

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// connect opens a connection that lasts, because closing one can wait for the kernel's other work on rules.
func connect() (*nftables.Conn, error) {
	// The kernel repeats every rule of a batch in its answer.
	const bufferSize = 2 << 20
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(conn *netlink.Conn) error {
		return errors.Join(conn.SetReadBuffer(bufferSize), conn.SetWriteBuffer(bufferSize))
	}))
}

// write replaces the table in one transaction, or removes it if there are no chains.
func write(conn *nftables.Conn, chains []chain) error {
	conn.AddTable(ownTable) // Or there might be none to delete.
	conn.DelTable(ownTable)
	if len(chains) > 0 {
		conn.AddTable(ownTable)
	}
	for _, c := range chains {
		conn.AddChain(c.Chain)
		for _, r := range c.rules {
			comment := userdata.AppendString(nil, userdata.TypeComment, r.comment)
			conn.AddRule(&nftables.Rule{Table: ownTable, Chain: c.Chain, Exprs: r.expressions, UserData: comment})
		}
	}
	return conn.Flush()
}

// isIntact notices what other software does to a table that is not its own: it flushes or deletes it.
func isIntact(conn *nftables.Conn, chains []chain) bool {
	for _, c := range chains {
		if rules, err := conn.GetRules(ownTable, c.Chain); err != nil || len(rules) != len(c.rules) {
			return false
		}
	}
	return true
}

// Remove deletes xdplb's table. It is no error if there is none, or if the kernel has no nftables.
func Remove() error {
	conn, err := connect()
	if err == nil {
		defer conn.CloseLasting() //nolint:errcheck // Nothing is pending.
		if _, err = conn.ListTableOfFamily(ownTable.Name, ownTable.Family); err == nil {
			err = write(conn, nil)
		}
	}
	if err == nil || errors.Is(err, unix.ENOENT) || isUnsupported(err) {
		return nil
	}
	return fmt.Errorf("remove the nftables table inet %s: %w", ownTable.Name, err)
}
