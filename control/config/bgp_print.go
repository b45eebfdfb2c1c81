package config

type (
	printedBGP struct {
		LocalAS   AS                `json:"localAS,omitempty"   yaml:"localAS,omitempty"`
		Neighbors []printedNeighbor `json:"neighbors,omitempty" yaml:"neighbors,omitempty"`
	}
	printedNeighbor struct {
		Address       string      `json:"address,omitempty"       yaml:"address,omitempty"`
		Interface     string      `json:"interface,omitempty"     yaml:"interface,omitempty"`
		RemoteAS      AS          `json:"remoteAS,omitempty"      yaml:"remoteAS,omitempty"`
		PasswordFile  string      `json:"passwordFile,omitempty"  yaml:"passwordFile,omitempty"`
		HoldTime      string      `json:"holdTime"                yaml:"holdTime"`
		Multihop      bool        `json:"multihop"                yaml:"multihop"`
		SourceAddress string      `json:"sourceAddress,omitempty" yaml:"sourceAddress,omitempty"`
		Communities   []string    `json:"communities,omitempty"   yaml:"communities,omitempty"`
		BFD           *printedBFD `json:"bfd,omitempty"           yaml:"bfd,omitempty"`
	}
	printedBFD struct {
		Interval    string `json:"interval"    yaml:"interval"`
		Multiplier  uint8  `json:"multiplier"  yaml:"multiplier"`
		RestartTime string `json:"restartTime" yaml:"restartTime"`
	}
)

// printed is nil without any setting, so that versions without the key can load the file.
func (b BGP) printed() *printedBGP {
	if b.LocalAS == 0 && len(b.Neighbors) == 0 {
		return nil
	}
	printed := &printedBGP{LocalAS: b.LocalAS}
	for _, neighbor := range b.Neighbors {
		printed.Neighbors = append(printed.Neighbors, neighbor.printed())
	}
	return printed
}

func (n Neighbor) printed() printedNeighbor {
	printed := printedNeighbor{
		Address: string(n.Gateway), Interface: n.Interface, RemoteAS: n.RemoteAS, PasswordFile: n.PasswordFile,
		HoldTime: n.HoldTime.String(), Multihop: n.Multihop,
	}
	if n.Address.IsValid() {
		printed.Address = n.Address.String()
	}
	if n.SourceAddress.IsValid() {
		printed.SourceAddress = n.SourceAddress.String()
	}
	for _, community := range n.Communities {
		printed.Communities = append(printed.Communities, community.String())
	}
	if n.BFD.IsSet() {
		printed.BFD = &printedBFD{n.BFD.Interval.String(), n.BFD.Multiplier, n.BFD.RestartTime.String()}
	}
	return printed
}
