// Package loader puts the dataplane into the kernel and is the only code that touches its maps.
//
// Programs, links and maps are pinned, so they go on working without an agent. A new agent adopts
// them and swaps programs in place.
package loader

// `make generate` sets the compiler and its flags.
//go:generate go tool bpf2go -target bpfel -tags linux -type limit -type role -type reason -type control -type priority -type lane_way -type transport -type tunnel_key -type address -type mac -type endpoint -type link -type node -type station -type vip -type service -type lane_node -type lane -type saved_sysctls -type nat_ports -type flow_key -type flow_entry -type sighting -type bfd_limit -type bfd_state -type udp_limit -type udp_flow_state bpf ../bpf/xdplb.c
//go:generate gzip -9 --no-name --keep --force bpf_bpfel.o
//go:generate go tool bpf2go -target bpfel -tags linux divert ../bpf/divert.c
//go:generate go tool bpf2go -target bpfel -tags linux -type batch -type address -type endpoint -type query positions ../bpf/positions.c
//go:generate go tool bpf2go -target bpfel -tags linux -no-global-types -type heard -type order watchdog ../bpf/watchdog.c
