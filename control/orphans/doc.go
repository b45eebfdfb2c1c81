// Package orphans ends the idle connections of a member that has died. Their clients would otherwise
// wait for a timeout, since nobody is left to tell them.
//
// Each member's [Replicator] copies the list of its connections to the [ReplicaStore] of up to four others.
// When it is Gone they send each client a challenge: a SYN+ACK on the established connection. The
// client answers with an ACK, as RFC 5961 requires, and the holder resets that like any packet that has
// no owner. If the connection has one after all, the ACK reaches it and nothing happens.
//
// An [Auditor] sends challenges the other way, to end the sockets of a member that was taken for dead
// and was not.
package orphans
