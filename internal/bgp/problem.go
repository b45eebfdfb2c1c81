package bgp

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	wire "github.com/osrg/gobgp/v4/pkg/packet/bgp"
)

// A Problem is why a neighbour is not told all that it should be, in words for the operator. The zero value is none.
type Problem struct { //nolint:errname // It is more often a field of a status than an error.
	Cause, Remedy string
}

func (p Problem) Error() string { return p.Cause + ": " + p.Remedy }

// ErrNoNeighbour is the problem of a node that Speaks, and to which none of the config's neighbours applies.
var ErrNoNeighbour = Problem{
	"none of the BGP neighbours is on this node's subnets, so it announces nothing",
	"list its router, or `address: gateway`; for a distant one set `multihop: true`",
}

const readRoutersLog = "see the router's log"

// A code is a NOTIFICATION's error code and subcode.
type code struct{ class, detail uint8 }

// RFC 4271, 4.5, with the subcodes of RFCs 4486, 6608 and 8538.
var (
	badLength          = code{wire.BGP_ERROR_MESSAGE_HEADER_ERROR, wire.BGP_ERROR_SUB_BAD_MESSAGE_LENGTH}
	badType            = code{wire.BGP_ERROR_MESSAGE_HEADER_ERROR, wire.BGP_ERROR_SUB_BAD_MESSAGE_TYPE}
	malformedOpen      = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, 0}
	badVersion         = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, wire.BGP_ERROR_SUB_UNSUPPORTED_VERSION_NUMBER}
	badPeerAS          = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, wire.BGP_ERROR_SUB_BAD_PEER_AS}
	badIdentifier      = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, wire.BGP_ERROR_SUB_BAD_BGP_IDENTIFIER}
	badParameter       = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, wire.BGP_ERROR_SUB_UNSUPPORTED_OPTIONAL_PARAMETER}
	badHoldTime        = code{wire.BGP_ERROR_OPEN_MESSAGE_ERROR, wire.BGP_ERROR_SUB_UNACCEPTABLE_HOLD_TIME}
	malformedUpdate    = code{wire.BGP_ERROR_UPDATE_MESSAGE_ERROR, wire.BGP_ERROR_SUB_MALFORMED_ATTRIBUTE_LIST}
	holdTimerExpired   = code{wire.BGP_ERROR_HOLD_TIMER_EXPIRED, 0}
	unexpectedInOpen   = code{wire.BGP_ERROR_FSM_ERROR, 1}
	unexpectedAfterIt  = code{wire.BGP_ERROR_FSM_ERROR, 2}
	unexpectedLater    = code{wire.BGP_ERROR_FSM_ERROR, 3}
	tooManyPrefixes    = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_MAXIMUM_NUMBER_OF_PREFIXES_REACHED}
	shutDown           = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_ADMINISTRATIVE_SHUTDOWN}
	deconfigured       = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_PEER_DECONFIGURED}
	connectionRejected = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_CONNECTION_REJECTED}
	outOfResources     = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_OUT_OF_RESOURCES}
	hardReset          = code{wire.BGP_ERROR_CEASE, wire.BGP_ERROR_SUB_HARD_RESET}
	bfdDown            = code{wire.BGP_ERROR_CEASE, 10} // RFC 9384
)

func (c code) String() string { return wire.NewNotificationErrorCode(c.class, c.detail).String() }

// An objection is a fault of the router's, which ends the session with a NOTIFICATION from this node.
type objection struct {
	code code
	data []byte
	Problem
}

// malformed objects to what no working router sends.
func malformed(c code, data ...byte) *objection {
	return &objection{c, data, Problem{"it sent what is not valid BGP (" + c.String() + ")", "check that it is a router, and " + readRoutersLog}}
}

// A notification is the router's own reason for ending the session.
type notification struct{ code code }

func (n notification) Error() string { return n.code.String() }

// explainNotification never repeats the router's own text.
func explainNotification(c code, p Peering, e Ends) Problem {
	switch c {
	case badPeerAS:
		return Problem{fmt.Sprintf("it expects another AS number than %d from %s", p.LocalAS, e.Local), "correct `localAS` or --bgp-local-as, or the router's remote AS"}
	case badHoldTime:
		return Problem{fmt.Sprintf("it refuses a hold time of %ds", p.HoldTime), "raise `holdTime`"}
	case badIdentifier:
		return Problem{fmt.Sprintf("it refuses this node's identifier, %s", p.ID), "give the router and each node an address of its own"}
	case holdTimerExpired:
		return Problem{"it heard nothing from this node for the hold time", "look for packet loss, and for an agent that gets no CPU time"}
	case bfdDown:
		return Problem{"it missed this node's BFD answers", "look for packet loss, or raise `interval` or `multiplier` under `bfd`"}
	case tooManyPrefixes:
		return Problem{"it allows fewer routes than there are VIPs", "raise its limit of prefixes"}
	case shutDown, deconfigured, connectionRejected:
		return Problem{fmt.Sprintf("it refuses a session with %s (%s)", e.Local, c), "make that address an enabled neighbour on the router"}
	default:
		return Problem{"it ended the session (" + c.String() + ")", readRoutersLog}
	}
}

// explain puts into words why an attempt ended. Many routers hang up for a while after any fault, so that alone
// is vague, and says less than the fault did.
func explain(err error, p Peering, e Ends, established bool) (problem Problem, vague bool) {
	if known, ok := errors.AsType[Problem](err); ok {
		return known, false
	}
	if objected, ok := errors.AsType[*objection](err); ok {
		return objected.Problem, false
	}
	if told, ok := errors.AsType[notification](err); ok {
		return explainNotification(told.code, p, e), told.code == connectionRejected
	}

	hungUp := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	switch {
	case hungUp && established:
		return Problem{"it closed the session without a reason", readRoutersLog}, true
	case hungUp:
		return Problem{fmt.Sprintf("it refuses a session with %s", e.Local), "make that address a neighbour on the router, and " + readRoutersLog}, true
	case errors.Is(err, syscall.ECONNREFUSED):
		return Problem{"it refuses connections to TCP port 179", "start BGP on the router, and let its firewall admit this node"}, false
	case os.IsTimeout(err) && !established && p.PasswordFile != "":
		return Problem{"it does not answer on TCP port 179, as when the password is wrong", "give `passwordFile` the router's password for this node, and check the firewalls"}, false
	case os.IsTimeout(err) && !established:
		return Problem{"it does not answer on TCP port 179, as when it expects a password", "set `passwordFile` if it does, and check the firewalls"}, false
	default:
		return Problem{err.Error(), "check that the router is up, and the way to it"}, false
	}
}
