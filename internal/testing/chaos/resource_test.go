//go:build unix && deep

package chaos_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
)

// access is a read of the counter or, if Value is not zero, a write.
type access struct {
	Token, Value int64
	Share        bool // it is made under a share, which has this Slot
	Slot         int
}

// counter is a resource that checks fencing tokens. It trusts the value that it is given, so only the lock
// and the tokens keep an increment from being lost.
type counter struct {
	mu                     sync.Mutex
	highest, highestWriter int64
	value                  int64
	accepted               []access
	refused                int
}

func (c *counter) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var a access
	if err := json.NewDecoder(r.Body).Decode(&a); err != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.Token < c.highestWriter || !a.Share && a.Token < c.highest {
		c.refused++
		w.WriteHeader(http.StatusConflict)
		return
	}
	c.highest = max(c.highest, a.Token)
	if !a.Share {
		c.highestWriter = a.Token
	}
	if a.Value != 0 {
		c.value, c.accepted = a.Value, append(c.accepted, a)
	}
	_ = json.NewEncoder(w).Encode(c.value)
}

// send ignores the hold's context on purpose, as a write that is already on its way would.
func (a access) send(url string) (value int64, err error) {
	body, err := json.Marshal(a)
	if err != nil {
		return 0, err
	}
	req, err := http.NewRequestWithContext(context.Background(), http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return 0, errors.New(resp.Status)
	}
	return value, json.NewDecoder(resp.Body).Decode(&value)
}
