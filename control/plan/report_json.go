package plan

import (
	"encoding/json"

	"github.com/xdplb/xdplb/loader/table"
)

type (
	plainVIPReport VIPReport

	// A sentVIPReport has the UDP services apart, since release 309003c would take them for TCP ones.
	sentVIPReport struct {
		plainVIPReport
		UDPServices []ServiceReport `json:"udpServices,omitempty"`
	}
)

// MarshalJSON writes the report as members send it.
func (r VIPReport) MarshalJSON() ([]byte, error) {
	sent := sentVIPReport{plainVIPReport: plainVIPReport(r)}
	sent.Services = nil
	for _, service := range r.Services {
		if service.Protocol == table.UDP {
			sent.UDPServices = append(sent.UDPServices, service)
		} else {
			sent.Services = append(sent.Services, service)
		}
	}
	return json.Marshal(sent)
}

// UnmarshalJSON is the inverse of MarshalJSON, but that the UDP services come last.
func (r *VIPReport) UnmarshalJSON(text []byte) error {
	var sent sentVIPReport
	if err := json.Unmarshal(text, &sent); err != nil {
		return err
	}
	*r = VIPReport(sent.plainVIPReport)
	for _, service := range sent.UDPServices {
		service.Protocol = table.UDP
		r.Services = append(r.Services, service)
	}
	return nil
}
