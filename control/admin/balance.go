package admin

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/xdplb/xdplb/internal/balance"
)

// A Balancer is the part of a member's agent that the commands which close connections talk to.
type Balancer interface {
	Snapshot() balance.Snapshot
	Give(balance.Order)
}

// withBalancer adds routes that only xdplb's own commands use.
func withBalancer(others http.Handler, balancer Balancer) http.Handler {
	routes := http.NewServeMux()
	routes.Handle("/", others)
	if balancer == nil {
		routes.HandleFunc("/balance", func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "this node has --role client and counts no connections: run it on a master", http.StatusNotFound)
		})
		return routes
	}
	routes.HandleFunc("GET /balance", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(balancer.Snapshot()) })
	routes.HandleFunc("POST /balance", func(w http.ResponseWriter, r *http.Request) {
		var order balance.Order
		if err := json.NewDecoder(r.Body).Decode(&order); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		balancer.Give(order)
	})
	return routes
}

// Snapshot asks how the connections are spread.
func (Client) Snapshot(ctx context.Context) (snapshot balance.Snapshot, err error) {
	body, err := call(ctx, http.MethodGet, "/balance", nil)
	if err == nil {
		err = json.Unmarshal(body, &snapshot)
	}
	if err == nil && !snapshot.Self.IsValid() {
		err = errors.New("the agent has yet to count the connections: try again in a moment")
	}
	return snapshot, err
}

// Give passes an order to the agent.
func (Client) Give(ctx context.Context, order balance.Order) error {
	body, err := json.Marshal(order)
	if err == nil {
		_, err = call(ctx, http.MethodPost, "/balance", body)
	}
	return err
}

func (s sink) putLoads(loads []balance.Load) {
	for _, load := range loads {
		vip, port := load.Service.VIP.String(), load.Service.Port.String()
		s.put(skewed, number(!load.SkewedSince.IsZero()), vip, port)
		for _, backend := range load.Backends {
			s.put(backendConnections, float64(backend.Open), vip, port, backend.Member.String())
			s.put(backendWeight, float64(backend.Weight), vip, port, backend.Member.String())
		}
	}
}
