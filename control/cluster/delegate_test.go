package cluster

import (
	"testing"

	"go.uber.org/zap"
)

// FuzzMessages covers all that an agent, or a caller, does with a decrypted message.
func FuzzMessages(f *testing.F) {
	list := ConnectionList{Instance: 1, VIP: vip4}
	for _, seed := range [][]byte{{}, {wireVersion}, append([]byte{99}, list.encode()[1:]...), {wireVersion, 99}, encodeReports(exampleReport()), list.encode()} {
		f.Add(seed)
	}

	f.Fuzz(func(t *testing.T, message []byte) {
		lists := 0
		d := newDelegate(Options{Log: zap.NewNop(), OnConnections: func(*ConnectionList) { lists++ }})
		err := d.receive(message)
		taken := lists + len(d.TakeReports())
		if err != nil {
			expectPrintable(t, err.Error(), 2*maxTextSize)
		}
		if taken > maxWaitingReports || taken > 0 && (err != nil || message[0] != wireVersion) {
			t.Errorf("%d items were taken from %q: %v", taken, message, err)
		}
	})
}

func TestAFullInboxIsLogged(t *testing.T) {
	log, warnings := observeWarnings()
	d := newDelegate(Options{Log: log})
	for i := range maxWaitingReports + 1 {
		d.NotifyMsg(encodeReports(reportOf(i, 1)))
	}
	if taken := len(d.TakeReports()); taken != maxWaitingReports || warnings.Len() != 1 {
		t.Errorf("%d reports were taken, with the warnings %v", taken, warnings.All())
	}
}
