package record

import (
	"cmp"
	"encoding/json"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// MaxData is the most that a Claim's data may take, as JSON. With it, all shares of a Lease fit in its annotations.
const MaxData = 1 << 10

// An Object identifies the Kubernetes object on whose behalf a Claim is held.
type Object struct {
	APIVersion string    `json:"apiVersion"`
	Kind       string    `json:"kind"`
	Namespace  string    `json:"namespace,omitempty"`
	Name       string    `json:"name"`
	UID        types.UID `json:"uid"`
}

// A Payload is what a Claim carries for its holder. It is kept as JSON text, so that a part which cannot be
// read spoils nothing else, and is carried over as it is. In a Hold, an empty part leaves the stored one alone.
type Payload struct{ data, object string }

const noData = "{}"

// WithData returns p with data that replaces what is stored, and the size of that.
func (p Payload) WithData(data map[string]string) (_ Payload, size int) {
	p.data = noData
	if len(data) > 0 {
		p.data = toJSON(data)
	}
	return p, len(p.data)
}

// WithObject returns p with an object that replaces the stored one.
func (p Payload) WithObject(o Object) Payload {
	p.object = toJSON(o)
	return p
}

// Data returns the data. It is nil if there is none, or it cannot be read.
func (p Payload) Data() (data map[string]string) {
	if json.Unmarshal([]byte(p.data), &data) != nil || len(data) == 0 {
		return nil
	}
	return data
}

// Object returns the object, if there is one and it can be read.
func (p Payload) Object() (o Object, ok bool) {
	ok = json.Unmarshal([]byte(p.object), &o) == nil && o.APIVersion != "" && o.Kind != "" && o.Name != "" &&
		o.UID != ""
	return o, ok
}

// over returns what to store for a hold that asks for p, and has had old.
func (p Payload) over(old Payload) Payload {
	p.data, p.object = cmp.Or(p.data, old.data), cmp.Or(p.object, old.object)
	if p.data == noData {
		p.data = ""
	}
	return p
}

// storedPayload is a Payload within the JSON of a hold's terms, or of a share.
type storedPayload struct {
	Data   json.RawMessage `json:"data,omitempty"`
	Object json.RawMessage `json:"object,omitempty"`
}

func (p Payload) stored() storedPayload {
	p = p.over(Payload{})
	return storedPayload{Data: []byte(p.data), Object: []byte(p.object)}
}

func (s storedPayload) parse() Payload {
	return Payload{data: string(s.Data), object: string(s.Object)}
}

// ObjectIn returns the object of the Claim that began at the given time, from its Lease's annotations.
func ObjectIn(annotations map[string]string, slot, limit int, acquired time.Time) (Object, bool) {
	key := termsKey
	if limit != Exclusive {
		key = shareKeys[slot]
	}
	var found struct {
		Acquired int64 `json:"acquired"`
		storedPayload
	}
	if json.Unmarshal([]byte(annotations[key]), &found) != nil || found.Acquired != acquired.UnixMicro() {
		return Object{}, false
	}
	return found.parse().Object()
}
