package plan

import "github.com/xdplb/xdplb/loader/table"

// FreshTable is the table that the last step would have made had it not kept the one before.
func (p *Planner) FreshTable() table.Table { return p.table }
