package supervisor

import (
	"context"
	"fmt"
	"strings"
)

func (h host) explainUnit(ctx context.Context) Absence {
	absence := Absence{Installed: true, State: "systemd does not say how the unit xdplb stands", Remedy: "its log is in `journalctl -u xdplb`"}
	output, err := h.run(ctx, "systemctl", "show", "xdplb.service", "--property=ActiveState,SubState,NRestarts")
	if err != nil {
		return absence
	}
	properties := map[string]string{}
	for line := range strings.Lines(string(output)) {
		name, value, _ := strings.Cut(line, "=")
		properties[name] = quote(value)
	}

	// Matching on the unit alone leaves out what systemd itself says about it.
	log, _ := h.run(ctx, "journalctl", "--boot", "--quiet", "--lines=200", "--output=cat", "_SYSTEMD_UNIT=xdplb.service")
	state := properties["ActiveState"]
	absence.State = fmt.Sprintf("the unit xdplb is %s (%s, restarts: %s)%s",
		state, properties["SubState"], properties["NRestarts"], lastWords(strings.Split(string(log), "\n")))
	absence.Overdue = state != "inactive"
	if state == "inactive" || state == "failed" {
		absence.Remedy = "run `systemctl enable --now xdplb`; " + absence.Remedy
	}
	return absence
}
