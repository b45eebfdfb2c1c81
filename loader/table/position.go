package table

// A Position is how far a TCP connection has come: for each end, the sequence number of the first byte that the other
// has not acknowledged. It tells a connection from a later one with the same ports. The zero value is an unknown one.
type Position struct {
	Client  uint32 `json:"client"`
	Backend uint32 `json:"backend"`
}
