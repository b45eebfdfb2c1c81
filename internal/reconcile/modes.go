package reconcile

import (
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/attachmode"
	"github.com/xdplb/xdplb/loader"
)

// A choice is why an interface was last given its mode.
type choice struct {
	reason string
	trial  *trial // nil unless native XDP has yet to show that it works
	// nativeIsMute says that it has failed that trial.
	nativeIsMute bool
	// preceded says that another's tc program ran first, when the attachment was last inspected.
	preceded bool
}

func (c choice) String() string {
	text := c.reason
	if c.trial != nil {
		text += "; no other member has confirmed yet that it transmits"
	}
	if c.preceded {
		text += "; another's tc program runs first, and must let the VIPs' traffic go on"
	}
	return text
}

// adviceFrom neither starts nor ends native XDP on an interface that could not be examined.
func adviceFrom(facts attachmode.Facts, err error) attachmode.Advice {
	if err != nil {
		return attachmode.Advice{Native: attachmode.Avoid, Reason: err.Error()}
	}
	return facts.Advise()
}

// prefer returns the mode to try first on an interface. It is given the mode that runs there, if any,
// and this agent's last choice for it, if any.
func prefer(asked config.Attach, advice attachmode.Advice, running loader.Mode, last *choice) (loader.Mode, choice) {
	switch {
	case asked != config.AttachAuto:
		return loader.Mode(asked), choice{reason: "the config asks for it"}
	case last != nil && last.nativeIsMute:
		return loader.TC, *last
	case advice.Native == attachmode.Avoid && running == loader.Native:
		// Leaving would cost the very reset that is to be avoided, and in a rolling upgrade on every node.
		return loader.Native, choice{reason: "it was running, and stays until the next boot because " + advice.Reason, trial: new(trial)}
	case advice.Native != attachmode.Use:
		return loader.TC, choice{reason: advice.Reason}
	case last == nil && running == loader.TC:
		// Native XDP may have failed its trial here, and another would be another outage.
		return loader.TC, choice{reason: "the previous agent used it, and a restart keeps it"}
	default:
		return loader.Native, choice{reason: advice.Reason, trial: new(trial)}
	}
}
