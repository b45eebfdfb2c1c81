package loader

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Some drivers reset the NIC whenever its XDP program changes, so an agent that finds its own program
// running leaves it there. Two programs are identical if they have the same fingerprint.

// A fingerprint is what the kernel tells of a loaded program.
type fingerprint struct {
	// tag is a hash of the instructions, as they were after relocation against this kernel.
	tag  string
	maps []mapFingerprint // in the order in which the program first uses them
}

// A mapFingerprint has the contents of a map of constants, of which each load makes a new one, and the ID of any other.
type mapFingerprint struct {
	id        ebpf.MapID
	constants string
}

// areIdentical is false also if either program can't be read, since a swap is always correct.
func areIdentical(a, b *ebpf.Program) bool {
	first, firstErr := fingerprintOf(a)
	second, secondErr := fingerprintOf(b)
	return firstErr == nil && secondErr == nil && first.tag == second.tag && slices.Equal(first.maps, second.maps)
}

func fingerprintOf(program *ebpf.Program) (fingerprint, error) {
	info, err := program.Info()
	if err != nil {
		return fingerprint{}, err
	}
	ids, told := info.MapIDs()
	if !told {
		return fingerprint{}, errors.New("the kernel does not list the program's maps")
	}
	whole := fingerprint{tag: info.Tag, maps: make([]mapFingerprint, len(ids))}
	for i, id := range ids {
		if whole.maps[i], err = fingerprintOfMap(id); err != nil {
			return fingerprint{}, err
		}
	}
	return whole, nil
}

func fingerprintOfMap(id ebpf.MapID) (mapFingerprint, error) {
	m, err := ebpf.NewMapFromID(id)
	if err != nil {
		return mapFingerprint{}, err
	}
	defer m.Close()
	info, err := m.Info()
	if err != nil {
		return mapFingerprint{}, err
	}
	isReadOnly := info.Frozen() && info.Flags&unix.BPF_F_RDONLY_PROG != 0
	if !isReadOnly || info.Type != ebpf.Array || info.MaxEntries != 1 {
		return mapFingerprint{id: id}, nil
	}
	constants, err := m.LookupBytes(firstEntry)
	return mapFingerprint{constants: string(constants)}, err
}

// digestOf covers what the kernel does not tell: the flags of the load, and which map or constant each
// instruction names, which the tag leaves out.
func digestOf(spec *ebpf.ProgramSpec) [sha256.Size]byte {
	var text bytes.Buffer
	fmt.Fprintln(&text, spec.Flags)
	for _, instruction := range spec.Instructions {
		if instruction.IsLoadFromMap() {
			fmt.Fprintln(&text, instruction.Reference(), instruction.Constant)
		}
	}
	return sha256.Sum256(text.Bytes())
}

// bindDigest makes a digest part of a program's fingerprint, as one more map of constants.
func bindDigest(program *ebpf.Program, digest [sha256.Size]byte) error {
	m, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "xdplb_digest", Type: ebpf.Array, KeySize: 4, ValueSize: sha256.Size, MaxEntries: 1, Flags: unix.BPF_F_RDONLY_PROG,
		Contents: []ebpf.MapKV{{Key: firstEntry, Value: digest}},
	})
	if err != nil {
		return err
	}
	defer m.Close()
	return errors.Join(m.Freeze(), program.BindMap(m))
}
