// Package doctor examines a machine, its network and its peers, before xdplb is installed or while it
// runs, and says what to do about all that is amiss.
//
// It changes nothing: it mounts, pins and attaches nothing, binds none of the agent's ports, and joins
// no cluster. It only sends questions, and listens.
package doctor

import (
	"context"
	"slices"
	"sync"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/peers"
)

// An exam has the facts that the checks share. Once they are gathered, it is only read.
type exam struct {
	privileged bool
	// status is empty unless inspected.
	status    admin.Status
	inspected bool
	// config has no VIPs if there is none.
	config config.Config
	// keys is nil without a key that is worth comparing.
	keys     [][]byte
	network  host.Network
	sites    host.Sites
	machines peers.List
}

// Examine runs every check that the config and the process's privileges allow. It takes a few seconds,
// and fails only if ctx ends.
func Examine(ctx context.Context, source config.Source) (Report, error) {
	e := new(exam)
	// Each of these builds on those before it.
	findings := slices.Concat(e.checkPrivileges(), e.inspect(ctx), e.loadConfig(source), e.loadKeys(ctx), e.locate(), e.resolve(ctx))
	findings = append(findings, together(ctx, e.checkConfigWarnings, e.checkKernel, e.checkMounts, e.checkPorts, e.checkImage, e.checkPrograms, e.checkNetwork, e.checkBGP, e.checkMasters, e.checkBackends)...)
	return Report{Findings: findings}, ctx.Err()
}

// A step is a part of the examination that needs no other.
type step func(context.Context) []Finding

// together runs the steps at once, since most of them wait, and keeps their findings in order.
func together(ctx context.Context, steps ...step) []Finding {
	return slices.Concat(inParallel(steps, func(run step) []Finding { return run(ctx) })...)
}

func inParallel[In, Out any](inputs []In, work func(In) Out) []Out {
	outputs := make([]Out, len(inputs))
	var workers sync.WaitGroup
	for i, input := range inputs {
		workers.Go(func() { outputs[i] = work(input) })
	}
	workers.Wait()
	return outputs
}

func (e *exam) isClient() bool { return e.config.Role == config.RoleClient }
