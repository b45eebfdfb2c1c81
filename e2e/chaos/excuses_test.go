package chaos

import (
	"flag"
	"time"
)

// The times that the manual names.
const (
	failoverTime       = 100 * time.Millisecond
	leaseTime          = time.Second
	goneAfter          = 2 * time.Second
	healingTime        = 2 * time.Second
	resetTime          = 3 * time.Second
	sharingTime        = 250 * time.Millisecond
	selfTestTime       = 3 * time.Second
	workerFailoverTime = 500 * time.Millisecond
	returnTime         = 1200 * time.Millisecond
	joinTime           = 3 * time.Second
	pathTime           = time.Second
	checkTimeout       = time.Second
)

// slack is added to those of a second or more, since the agents share a noisy machine.
const slack = 700 * time.Millisecond

var lateness = flag.Duration("lateness", slack, "by how much a failover may exceed the manual's time")

// An excuse is what plain TCP would have met too, or a passage of the manual that allows a mishap.
type excuse string

const (
	unexcused            excuse = ""
	excuseFailover       excuse = "a member had just fallen silent"
	excuseTwoSuspects    excuse = "one member was silent, and another's echoes went astray"
	excusePartition      excuse = "a partition had just begun or healed"
	excuseOwnerDied      excuse = "its backend died"
	excuseTwinBroke      excuse = "its plain twin broke too"
	excuseTwinTooLate    excuse = "its backend died before the twin was open"
	excuseHolderDied     excuse = "the holder that translated it died"
	excuseVIPLeft        excuse = "the VIP left a holder that was drained, or whose backend was out"
	excuseNetwork        excuse = "plain TCP reached no master either"
	excuseRecovering     excuse = "plain TCP had not recovered from the network's fault either"
	excuseChance         excuse = "the network lost packets by chance"
	excuseSessions       excuse = "the routers' sessions had to come back"
	excusePathChange     excuse = "a filter had just closed its path"
	excuseRepliesAstray  excuse = "the VIP had moved, and a member could not yet turn its replies"
	excuseOwnerAcross    excuse = "its master was across a partition"
	excuseBackendOut     excuse = "its backend was out"
	excuseBackendUnheard excuse = "its backend could not be heard"
	excuseOldTable       excuse = "a thawed VM took it, by its old table"
	excuseReturned       excuse = "it went back to an earlier backend"
	excuseObstructed     excuse = "a master had just become unreachable"
	excuseUnchecked      excuse = "a backend had died since its last check"
	excuseRelayed        excuse = "its master relayed it to the targetPort"
	excuseOwnerAway      excuse = "its master was cut off"
	excuseOwnerGone      excuse = "its master was silent for goneAfter"
	excuseReusedPort     excuse = "an earlier connection from its port had ended unknown to its master"
	excuseNATPort        excuse = "a backend may have had a socket left on its NAT port"
	excuseInTime         excuse = "by its deadline"
	excuseTwoHolders     excuse = "it was opened while two holders competed"
	excuseUnfairContest  excuse = "two holders competed while an agent was down"
	excuseUnintroduced   excuse = "a member had booted, and could meet no other agent"
	excuseNobody         excuse = "no backend within reach"
	excuseUnshared       excuse = "its master had not shared it"
	excuseDoubt          excuse = "another member was in doubt"
	excuseListLost       excuse = "the members that store its connection list were down too"
)
