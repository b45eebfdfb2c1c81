package cluster

// Visit is the former name of Reply.
//
// Deprecated: Use Reply.
type Visit = Reply
