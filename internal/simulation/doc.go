// Package simulation runs whole clusters of agents in virtual time. It has only tests.
//
// Each agent's step, planner and advertisers are the real ones. All that surrounds them is a model: the
// network, the kernels and their dataplanes, the backends and clients, and the agent's sources and
// reconcilers. testdata/README.md says how to run it and how to write a scenario.
package simulation
