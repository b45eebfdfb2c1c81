package admin

import (
	"context"
	"errors"
	"net/http"
	"net/url"
)

// An Upkeeper is the part of an agent that the commands for maintenance talk to.
type Upkeeper interface {
	// DrainPermanently drains the node until it is undrained, whether or not it reboots.
	DrainPermanently(context.Context) error
	// Forget has the members drop one that is Gone, named by its address or its hostname.
	Forget(ctx context.Context, member string) error
	// SayGoodbye has them drop this one, if it is Gone soon.
	SayGoodbye(context.Context) error
	// Restart returns once the agent has begun to stop.
	Restart(context.Context) error
}

const (
	drainPermanentlyPath = "/drain/permanently"
	forgetPath           = "/forget"
	goodbyePath          = "/goodbye"
	restartPath          = "/restart"
)

// withUpkeeper adds routes that only xdplb's own commands use.
func withUpkeeper(others http.Handler, upkeeper Upkeeper) http.Handler {
	if upkeeper == nil {
		return others
	}
	routes := http.NewServeMux()
	routes.Handle("/", others)
	for path, act := range map[string]func(*http.Request) error{
		drainPermanentlyPath: func(r *http.Request) error { return upkeeper.DrainPermanently(r.Context()) },
		forgetPath:           func(r *http.Request) error { return upkeeper.Forget(r.Context(), r.FormValue("member")) },
		goodbyePath:          func(r *http.Request) error { return upkeeper.SayGoodbye(r.Context()) },
		restartPath:          func(r *http.Request) error { return upkeeper.Restart(r.Context()) },
	} {
		routes.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
			if err := act(r); err != nil {
				http.Error(w, err.Error(), http.StatusConflict)
			}
		})
	}
	return routes
}

// DrainPermanently is that of an Upkeeper.
func (Client) DrainPermanently(ctx context.Context) error { return ask(ctx, drainPermanentlyPath) }

// Forget is that of an Upkeeper.
func (Client) Forget(ctx context.Context, member string) error {
	return ask(ctx, forgetPath+"?"+url.Values{"member": {member}}.Encode())
}

// SayGoodbye is that of an Upkeeper.
func (Client) SayGoodbye(ctx context.Context) error { return ask(ctx, goodbyePath) }

// Restart is that of an Upkeeper.
func (Client) Restart(ctx context.Context) error { return ask(ctx, restartPath) }

func ask(ctx context.Context, path string) error {
	const unknownRoute = "404 page not found"
	_, err := call(ctx, http.MethodPost, path, nil)
	if err != nil && err.Error() == unknownRoute {
		return errors.New("the running agent is of an older version, which can't do that: upgrade it first")
	}
	return err
}
