package reconcile

import (
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/attachmode"
	"github.com/xdplb/xdplb/loader"
)

func TestPreferredMode(t *testing.T) {
	const auto, none = config.AttachAuto, loader.Mode("")
	mute := &choice{nativeIsMute: true}
	for name, c := range map[string]struct {
		asked   config.Attach
		native  attachmode.Verdict
		running loader.Mode
		last    *choice
		want    loader.Mode
	}{
		"a harmless driver":                {auto, attachmode.Use, none, nil, loader.Native},
		"another driver":                   {auto, attachmode.Avoid, none, nil, loader.TC},
		"another driver, found in native":  {auto, attachmode.Avoid, loader.Native, nil, loader.Native},
		"another driver, found in generic": {auto, attachmode.Avoid, loader.Generic, nil, loader.TC},
		"beside Calico, found in native":   {auto, attachmode.Leave, loader.Native, nil, loader.TC},
		"a restart in tc":                  {auto, attachmode.Use, loader.TC, nil, loader.TC},
		"a reload from tc to auto":         {auto, attachmode.Use, loader.TC, new(choice), loader.Native},
		"after a failed trial":             {auto, attachmode.Use, loader.TC, mute, loader.TC},
		"named, after a failed trial":      {config.AttachNative, attachmode.Use, loader.TC, mute, loader.Native},
		"named, against the advice":        {config.AttachNative, attachmode.Leave, none, nil, loader.Native},
		"named, where native XDP may stay": {config.AttachTC, attachmode.Avoid, loader.Native, nil, loader.TC},
	} {
		mode, why := prefer(c.asked, attachmode.Advice{Native: c.native}, c.running, c.last)
		wantTrial := c.asked == auto && c.want == loader.Native
		if mode != c.want || (why.trial != nil) != wantTrial {
			t.Errorf("%s: got %s, %#v", name, mode, why)
		}
	}
}
