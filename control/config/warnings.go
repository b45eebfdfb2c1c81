package config

import "fmt"

// Warnings lists what is valid and probably not meant, each with its remedy.
func (c Config) Warnings() (warnings []string) {
	for _, vip := range c.VIPs {
		for _, service := range vip.Services {
			if service.Check.Overlooked {
				warnings = append(warnings, fmt.Sprintf("%s is listed without a check type, so it is checked by TCP, which an apiserver "+
					"passes while it is not ready: set `check: {type: https}`, or `type: tcp` if that is meant", service.PortID().On(vip.Address)))
			}
		}
	}
	return warnings
}
